// Makes the page match a fresh copy, and keeps the reader's selection, focus and place.
function updateInPlace(old, fresh) {
  const selection = getSelection();
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
  const focused = document.activeElement;
  const inView = scrollY ? landmarksInView(old) : [];
  inView.sort(([a], [b]) => b.contains(anchorNode) - a.contains(anchorNode));

  morph(old, fresh);

  // Moving an element takes both away from it.
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  if (!isCollapsed && anchorNode.isConnected && focusNode.isConnected) {
    const within = (node, offset) => [node, Math.min(offset, node.length ?? node.childNodes.length)];
    selection.setBaseAndExtent(...within(anchorNode, anchorOffset), ...within(focusNode, focusOffset));
  }
  // Follows the selection or else the top row, but not a row that has left its neighbours.
  const shifts = inView
    .filter(([element]) => element.isConnected)
    .map(([element, top]) => Math.round(element.getBoundingClientRect().top - top));
  const shared = shifts.find((shift, index) => shifts.lastIndexOf(shift) !== index);
  scrollBy(0, shared ?? shifts[0] ?? 0);
}

function landmarksInView(root) {
  return [...root.querySelectorAll("[id]")]
    .filter((element) => !element.querySelector("[id]") && !element.closest("details:not([open])"))
    .map((element) => [element, element.getBoundingClientRect()])
    .filter(([, box]) => box.height && box.bottom > 0 && box.top < innerHeight)
    .map(([element, box]) => [element, box.top]);
}

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue; // a fold is the reader's
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const spare = [...old.childNodes];
  const wanted = [...fresh.childNodes].map((child) => {
    const index = spare.findIndex((node) => node.nodeName === child.nodeName && node.id === child.id);
    if (index < 0) return child;
    const [kept] = spare.splice(index, 1);
    morph(kept, child);
    return kept;
  });
  spare.forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    if (old.childNodes[index] !== node) old.insertBefore(node, old.childNodes[index] ?? null);
  });
}
