// Joins the chat, the editor and the presets.

import { request } from "./api.js";
import { startChat } from "./chat.js";
import { check, constraint, startEditor } from "./editor.js";
import { startPresets } from "./presets.js";

const [form, sampling, model, key] =
  ["settings", "sampling", "model", "key"].map((id) => document.getElementById(id));

function settings() {
  if (!form.reportValidity()) return null;
  const given = [...sampling.querySelectorAll("input")].filter((input) => input.value !== "");
  const numbers = Object.fromEntries(given.map((input) => [input.name, input.valueAsNumber]));
  return { ...numbers, ...constraint(), system: form.elements.system.value.trim() };
}

async function connect() {
  try {
    const { data: [card] } = await (await request("v1/models")).json();
    model.textContent = `${card.id} · ${card.max_model_len.toLocaleString("en")} tokens of context`;
  } catch (error) {
    model.textContent = error.code === "invalid_api_key" ? "Enter this server's API key." : error.message;
  }
}

form.addEventListener("submit", (event) => event.preventDefault());
key.addEventListener("change", () => connect().then(check));
startChat(settings);
startEditor();
startPresets(check);
connect();
