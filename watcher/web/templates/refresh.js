// Swaps in a fresh <main> instead of reloading, which keeps the reader's place.
const EVERY_MS = 10000;
const lost = document.getElementById("lost");
let freshAt = new Date();

async function refresh() {
  if (document.hidden) return;
  try {
    // Built from parts, because fetch() refuses an address with a password in it.
    const address = location.origin + location.pathname + location.search;
    const reply = await fetch(address, { signal: AbortSignal.timeout(EVERY_MS) });
    const page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (!page.getElementById("lost")) throw new Error("not a page of watcher's");
    lost.hidden = true;
    if (!getSelection().isCollapsed) return; // someone is copying a path
    show(page);
  } catch {
    lost.textContent = `Cannot reach watcher. This page is from ${freshAt.toLocaleString()}.`;
    lost.hidden = false;
  }
}

function show(page) {
  const focused = document.activeElement.getAttribute("href");
  const { scrollX, scrollY } = window;
  document.querySelector("main").replaceWith(page.querySelector("main"));
  document.title = page.title;
  scrollTo(scrollX, scrollY);
  [...document.links].find((link) => link.getAttribute("href") === focused)?.focus({ preventScroll: true });
  freshAt = new Date();
}

setInterval(refresh, EVERY_MS);
document.addEventListener("visibilitychange", refresh);
