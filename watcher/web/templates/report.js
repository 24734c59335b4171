// Search, filter and pages, kept after the "#" of the address. Without it, every run shows.
const byId = (id) => document.getElementById(id);
const pageSize = Number(byId("runs").dataset.pageSize);
const folded = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const runs = [...document.querySelectorAll("details.run")].map((element) => {
  const summary = element.querySelector("summary").textContent;
  return { element, kind: element.dataset.kind, text: `${element.dataset.search} ${folded(summary)}` };
});
const asked = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

function link(changes) {
  const given = Object.entries({ ...asked(), page: "", ...changes }).filter(([, value]) => value);
  return `#${new URLSearchParams(given)}`;
}

function list() {
  const { q = "", show = "all", page } = asked();
  const words = folded(q).split(/\s+/);
  const found = runs.filter(({ text }) => words.every((word) => text.includes(word)));
  const ofKind = (kind) => found.filter((run) => kind === "all" || run.kind === kind);
  const chosen = ofKind(show);
  const pages = Math.max(1, Math.ceil(chosen.length / pageSize));
  const at = Math.min(pages, Math.max(1, parseInt(page) || 1));
  const shown = new Set(chosen.slice((at - 1) * pageSize, at * pageSize));
  for (const run of runs) run.element.hidden = !shown.has(run);

  for (const tab of byId("find").querySelectorAll("a")) {
    tab.href = link({ show: tab.dataset.show });
    tab.ariaCurrent = tab.dataset.show === show ? "page" : null;
    tab.lastElementChild.textContent = ofKind(tab.dataset.show).length.toLocaleString("en");
  }
  if (byId("search").value !== q) byId("search").value = q;
  byId("none").hidden = chosen.length > 0;
  byId("pages").hidden = pages === 1;
  byId("pages").querySelector("span").textContent = `Page ${at} of ${pages}`;
  Object.assign(byId("previous"), { href: link({ page: at - 1 }), hidden: at === 1 });
  Object.assign(byId("next"), { href: link({ page: at + 1 }), hidden: at === pages });
}

byId("find").hidden = runs.length < 2;
byId("find").addEventListener("submit", (event) => event.preventDefault());
byId("search").addEventListener("input", ({ target }) => {
  history.replaceState(null, "", link({ q: target.value }));
  list();
});
addEventListener("hashchange", () => {
  list();
  scrollTo(0, 0);
});
list();
