// The Clipboard API needs HTTPS or localhost, and the page is often neither.
document.addEventListener("click", async ({ target }) => {
  if (!target.matches(".copyable button")) return;
  const code = target.previousElementSibling;
  getSelection().selectAllChildren(code);
  let copied = true;
  try {
    await navigator.clipboard.writeText(code.textContent);
  } catch {
    copied = document.execCommand("copy");
  }
  target.textContent = copied ? "Copied" : "Selected";
  setTimeout(() => (target.textContent = "Copy"), 2000);
});
