// Keeps the page up to date, also in a background tab, and says so when it cannot.
const EVERY_MS = 10000;
const TYPING_MS = 250;
const icon = document.querySelector("link[rel=icon]");
let freshAt = new Date();
let latest = 0;
let typing;
const faults = () => JSON.parse(document.querySelector("main").dataset.faults);
const seen = new Set(Object.keys(faults()));
const news = document.getElementById("news");

// The cookie has taken over, so the token leaves the address bar, and any link copied from it.
const given = location.search.slice(1).split("&");
if (given.some(part => part.startsWith("token="))) {
  const rest = given.filter(part => !part.startsWith("token=")).join("&");
  history.replaceState(null, "", location.origin + location.pathname + (rest && `?${rest}`));
}

async function refresh() {
  const request = ++latest;
  let page, trouble = "Cannot reach watcher.";
  try {
    // Built from parts, because fetch() refuses an address with a password in it.
    const address = location.origin + location.pathname + location.search;
    const reply = await fetch(address, {
      headers: { "X-Requested-With": "fetch" },
      signal: AbortSignal.timeout(EVERY_MS - 1000),
    });
    page = new DOMParser().parseFromString(await reply.text(), "text/html");
    trouble = reply.status === 401
      ? "Watcher did not accept the token. Reload to sign in again."
      : `The server answered with HTTP ${reply.status}, not with this page.`;
  } catch {
    page = null;
  }
  if (request !== latest) return;
  if (page?.getElementById("lost")) show(page);
  else showTrouble(trouble);
}

function show(page) {
  setLost("");
  updateInPlace(document.querySelector("main"), page.querySelector("main"));
  document.title = page.title;
  icon.href = page.querySelector("link[rel=icon]").href;
  freshAt = new Date();
  showNews();
}

// A fault is listed at the top, so a reader who is further down is told until they go there.
function showNews() {
  if (scrollY < 1) Object.keys(faults()).forEach((key) => seen.add(key));
  const fresh = Object.entries(faults()).filter(([key]) => !seen.has(key));
  const more = fresh.length > 1 ? `, and ${fresh.length - 1} more` : "";
  const text = fresh.length ? `↑ New: ${fresh[0][1]}${more}` : "";
  if (news.textContent !== text) news.textContent = text;
  news.hidden = !text;
}

function showTrouble(trouble) {
  setLost(`${trouble} This page is from ${freshAt.toLocaleString()}.`);
  Object.assign(document.getElementById("daemon"), { className: "dot critical", textContent: "Not connected" });
  document.title = "(?) Not connected · watcher";
  icon.href = "data:,";
}

function setLost(text) {
  const lost = document.getElementById("lost");
  if (lost.textContent !== text) lost.textContent = text;
  lost.hidden = !text;
  document.body.classList.toggle("lost", Boolean(text));
}

document.addEventListener("input", ({ target }) => {
  const query = new URLSearchParams(new FormData(target.form));
  if (!target.value) query.delete("q");
  history.replaceState(null, "", String(query) ? `?${query}` : location.pathname);
  clearTimeout(typing);
  typing = setTimeout(refresh, TYPING_MS);
});
news.addEventListener("click", () => scrollTo(0, 0));
addEventListener("scroll", () => news.hidden || showNews());
setInterval(refresh, EVERY_MS);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("pageshow", ({ persisted }) => persisted && refresh());
