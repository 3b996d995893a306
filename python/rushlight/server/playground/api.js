// The server's routes. Addresses are relative, since the app may be mounted anywhere.

const key = document.getElementById("key");

/** Carries the fields of the server's error object. */
function failure(error) {
  return Object.assign(new Error(error.message), error);
}

export async function request(path, body, signal) {
  const headers = { "content-type": "application/json" };
  if (key.value) headers.authorization = `Bearer ${key.value}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401) key.hidden = false;
  const answer = await response.json().catch(() => null);
  throw failure(answer?.error ?? { message: `The server answered ${response.status}.` });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { done, value } = await reader.read();
    if (done) throw new Error("The connection was cut.");
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const frame of frames) {
      const data = frame.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw failure(event.error);
      yield event;
    }
  }
}
