// HTTP and WebSocket clients for `nndvs demo`. Every URL is relative, so it inherits the token in the page's path.

const RESPONSE_TIMEOUT_MS = 15000; // The longest time without data from the server.
const ERROR_CLOSE_CODE = 4000; // With this code, the close frame's reason is an error message for the user.

/** The server is unreachable. Unlike other errors, this one is retried automatically. */
export class ConnectionLostError extends Error {
  constructor() {
    super("The connection to the computer is lost. Check that nndvs demo still runs, and the Wi-Fi. Trying again…");
  }
}

/** Reads a response's whole body, and calls `onChunk` whenever a part of it arrives. */
async function readBody(response, onChunk) {
  const reader = response.body.getReader();
  const chunks = [];
  while (true) {
    onChunk();
    const { done, value } = await reader.read();
    if (done) return new Blob(chunks);
    chunks.push(value);
  }
}

/**
 * Sends one HTTP request. Its timeout restarts whenever data arrives, so a slow download completes.
 * @param {string} url
 * @param {RequestInit} [options]
 * @returns {Promise<Blob>} The response's body.
 * @throws {ConnectionLostError | Error} For an HTTP error status, an Error whose message is the response body.
 */
export async function fetchBlob(url, options) {
  const controller = new AbortController();
  let timer;
  const restartTimeout = () => {
    clearTimeout(timer);
    timer = setTimeout(() => controller.abort(), RESPONSE_TIMEOUT_MS);
  };
  let response;
  let body;
  try {
    restartTimeout();
    response = await fetch(url, { ...options, signal: controller.signal });
    body = await readBody(response, restartTimeout);
  } catch {
    throw new ConnectionLostError();
  } finally {
    clearTimeout(timer);
  }
  if (!response.ok) throw new Error(await body.text());
  return body;
}

/** Returns the body from `fetchBlob` as an ArrayBuffer. */
export async function fetchBytes(url) {
  return (await fetchBlob(url)).arrayBuffer();
}

/** Returns the body from `fetchBlob` as a string. */
export async function fetchText(url, options) {
  return (await fetchBlob(url, options)).text();
}

/** Returns the body from `fetchBlob`, parsed as JSON. */
export async function fetchJson(url, options) {
  return JSON.parse(await fetchText(url, options));
}

/** A request-response WebSocket with at most one request in flight, so that no queue builds up. */
export class Channel {
  #socket;
  #pendingRequest = null;
  #error = null;

  /**
   * Connects, and waits for the server's first message, which confirms that it is below its WebSocket limit.
   * @param {string} url
   * @returns {Promise<Channel>}
   */
  static async open(url) {
    // A failed WebSocket handshake reports no cause. HTTP requests before and after it rule out an unreachable server
    // and an old token.
    await fetchBlob("config.json");
    const channel = new Channel(url);
    await channel.#waitForResponse().catch(async (error) => {
      if (!(error instanceof ConnectionLostError)) throw error;
      await fetchBlob("config.json");
      throw new Error(
        "The browser refused the WebSocket. iPhones are reported to do so with a self-signed certificate. " +
          "Run on the phone instead.",
      );
    });
    return channel;
  }

  constructor(url) {
    this.#socket = new WebSocket(new URL(url, location.href).href.replace(/^http/, "ws"));
    this.#socket.binaryType = "arraybuffer";
    this.#socket.onmessage = ({ data }) => this.#pendingRequest?.resolve(data);
    this.#socket.onclose = ({ code, reason }) =>
      this.#closeWithError(code === ERROR_CLOSE_CODE ? new Error(reason) : new ConnectionLostError());
  }

  /**
   * Sends one message and waits for its response.
   * @param {string | Uint8Array} message
   * @returns {Promise<string | ArrayBuffer>} Rejects if the socket closes, or after `RESPONSE_TIMEOUT_MS`.
   */
  request(message) {
    if (this.#error) return Promise.reject(this.#error);
    this.#socket.send(message);
    return this.#waitForResponse();
  }

  close() {
    this.#closeWithError(new ConnectionLostError());
  }

  #waitForResponse() {
    const timer = setTimeout(() => this.close(), RESPONSE_TIMEOUT_MS);
    const response = new Promise((resolve, reject) => {
      this.#pendingRequest = { resolve, reject };
    });
    return response.finally(() => clearTimeout(timer));
  }

  #closeWithError(error) {
    this.#error ??= error;
    this.#pendingRequest?.reject(this.#error);
    this.#socket.close();
  }
}
