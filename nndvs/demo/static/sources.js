// Frame sources: the device's camera, a local video file, and the server's camera.

/**
 * @typedef {object} SourceFrame
 * @property {HTMLVideoElement | ImageBitmap} image
 * @property {number} width
 * @property {number} height
 * @property {number} timestampS
 * @property {number} sequenceNumber A gap between two values is the number of dropped frames.
 *
 * @typedef {object} FrameSource
 * @property {() => Promise<SourceFrame>} readFrame Waits for a new frame. Frames that arrive between calls are dropped.
 * @property {() => void} close
 * @property {boolean} [mirror] Whether to display the frames flipped horizontally, as for a front camera.
 */

import { Channel } from "./network.js";

const CAMERA_CONSTRAINTS = { width: { ideal: 1920 }, height: { ideal: 1080 }, frameRate: { ideal: 30 } };
const CAMERA_ERROR_MESSAGES = {
  NotAllowedError: "The camera is not allowed. Allow it in this site's settings, or open a video file.",
  NotFoundError: "No camera was found. Attach one, or open a video file.",
  NotReadableError: "The camera cannot be started. Close other apps that use it, or open a video file.",
};

/** @implements {FrameSource} */
class VideoElementSource {
  #video = document.createElement("video");
  #error = null;
  #rejectPendingRead = null;
  #sequenceNumber = 0;

  constructor(videoProperties) {
    Object.assign(this.#video, { muted: true, playsInline: true, className: "source-video" }, videoProperties);
    // Browsers stop presenting the frames of a video element that is not in the document.
    document.body.append(this.#video);
  }

  /** Starts playback and returns this source. A playback failure, now or later, is reported as `errorMessage`. */
  async play(errorMessage) {
    this.#video.onerror = () => this.setError(new Error(errorMessage));
    const isPlaying = await this.#video.play().then(() => this.#video.videoWidth > 0, () => false);
    if (isPlaying) return this;
    this.close();
    throw new Error(errorMessage);
  }

  readFrame() {
    if (this.#error) return Promise.reject(this.#error);
    const video = this.#video;
    return new Promise((resolve, reject) => {
      this.#rejectPendingRead = reject;
      const resolveFrame = (timestampS) => {
        const { videoWidth: width, videoHeight: height } = video;
        resolve({ image: video, width, height, timestampS, sequenceNumber: this.#sequenceNumber });
      };
      const callbackId = video.requestVideoFrameCallback((nowMs, { captureTime, mediaTime, presentedFrames }) => {
        this.#sequenceNumber = presentedFrames;
        // A live stream's `mediaTime` can stay at zero.
        resolveFrame(video.srcObject ? (captureTime ?? nowMs) / 1000 : mediaTime);
      });
      // A file of one frame presents it only once. Repeat it after each whole loop without a callback.
      let seekCount = 0;
      video.onseeked = () => {
        if (++seekCount !== 2) return;
        video.cancelVideoFrameCallback(callbackId);
        resolveFrame(0);
      };
    });
  }

  /** Rejects the pending `readFrame` call and all later ones with the first error that is set. */
  setError(error) {
    this.#error ??= error;
    this.#rejectPendingRead?.(this.#error);
  }

  close() {
    this.setError(new Error("The source is closed."));
    this.#video.srcObject?.getTracks().forEach((track) => track.stop());
    URL.revokeObjectURL(this.#video.src);
    this.#video.remove(); // Removal also pauses playback.
  }
}

function checkVideoFrameCallbackSupport() {
  if (!HTMLVideoElement.prototype.requestVideoFrameCallback) {
    throw new Error("This browser cannot follow a video frame by frame. Use a newer one.");
  }
}

/**
 * Opens one of this device's cameras.
 * @param {"environment" | "user"} facingMode
 * @returns {Promise<FrameSource>}
 * @throws {Error} If the context is not secure, or the camera is missing, denied or in use.
 */
export async function openCamera(facingMode) {
  checkVideoFrameCallbackSupport();
  if (!navigator.mediaDevices) {
    throw new Error("A camera needs HTTPS. Start nndvs demo with --lan, or open a video file.");
  }
  const stream = await navigator.mediaDevices
    .getUserMedia({ video: { facingMode, ...CAMERA_CONSTRAINTS } })
    .catch((error) => {
      const fallbackMessage = `The camera failed: ${error.message}. Open a video file instead.`;
      throw new Error(CAMERA_ERROR_MESSAGES[error.name] ?? fallbackMessage);
    });
  const source = new VideoElementSource({ srcObject: stream });
  const [track] = stream.getVideoTracks();
  track.onended = () => source.setError(new Error("The camera stopped. Check that it is attached and allowed."));
  source.mirror = (track.getSettings().facingMode ?? facingMode) === "user";
  return source.play("The camera delivers no frames. Try the other one, or open a video file.");
}

/**
 * Plays a local video file in a loop. The file is not uploaded.
 * @param {File} file
 * @returns {Promise<FrameSource>}
 * @throws {Error} If the browser cannot decode the file.
 */
export function openFile(file) {
  checkVideoFrameCallbackSupport();
  const source = new VideoElementSource({ src: URL.createObjectURL(file), loop: true });
  return source.play(`This browser cannot play ${file.name}. Choose an H.264 or VP9 video.`);
}

/**
 * Opens the camera of `nndvs demo --camera`, whose frames arrive as JPEG over a WebSocket.
 * @returns {Promise<FrameSource>}
 */
export async function openServerCamera() {
  const channel = await Channel.open("camera");
  let bitmap = null;
  return {
    async readFrame() {
      const message = await channel.request("next");
      const header = new Float64Array(message, 0, 2);
      const [timestampS, sequenceNumber] = header;
      const jpeg = new Blob([new Uint8Array(message, header.byteLength)], { type: "image/jpeg" });
      bitmap?.close();
      bitmap = await createImageBitmap(jpeg);
      return { image: bitmap, width: bitmap.width, height: bitmap.height, timestampS, sequenceNumber };
    },
    close: () => channel.close(),
  };
}
