// Named settings, in the browser's storage. The API key is not among them.

const [settings, form, list, name, remove, status] =
  ["settings", "presets", "preset", "preset-name", "delete", "preset-status"]
    .map((id) => document.getElementById(id));
// An entry for each preset, so that two tabs can't undo each other's.
const PREFIX = "rushlight.preset.";

/** Storage may be full, switched off or damaged. */
function trying(action) {
  return (event) => {
    event?.preventDefault();
    try {
      status.textContent = action() ?? "";
    } catch (error) {
      status.textContent = `The browser's storage failed: ${error.message}`;
    }
  };
}

function refresh(chosen = "") {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(PREFIX)).sort();
  const names = keys.map((key) => key.slice(PREFIX.length));
  list.replaceChildren(new Option("Load…", ""), ...names.map((each) => new Option(each, each)));
  list.value = chosen;
  remove.disabled = !list.value;
}

/** `changed()` is called once a preset is in the form. */
export function startPresets(changed) {
  form.addEventListener("submit", trying(() => {
    const chosen = name.value.trim();
    if (!chosen) return "A preset needs a name.";
    localStorage.setItem(PREFIX + chosen, JSON.stringify(Object.fromEntries(new FormData(settings))));
    refresh(chosen);
    return "Saved in this browser.";
  }));
  list.addEventListener("change", trying(() => {
    remove.disabled = !list.value;
    if (!list.value) return;
    const values = JSON.parse(localStorage.getItem(PREFIX + list.value));
    settings.reset();
    for (const [field, value] of Object.entries(values)) {
      if (settings.elements[field]) settings.elements[field].value = value;
    }
    name.value = list.value;
    changed();
  }));
  remove.addEventListener("click", trying(() => {
    localStorage.removeItem(PREFIX + list.value);
    refresh();
  }));
  addEventListener("storage", trying(() => refresh(list.value)));
  trying(refresh)();
}
