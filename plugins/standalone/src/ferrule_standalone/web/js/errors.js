// As `FerruleStatus` in ferrule.h.
export const STATUS = { fail: 1, invalidArgument: 2, noSuchFile: 3, badWeights: 4, unsupported: 5, notCompiled: 6, stopped: 7, outOfMemory: 8 };

export class FerruleError extends Error {
  constructor(status, message, options) {
    super(message, options);
    this.name = 'FerruleError';
    this.status = status;
  }
}

export const invalid = (message) => new FerruleError(STATUS.invalidArgument, message);

export const mebibytes = (bytes) => `${(bytes / 2 ** 20).toFixed(1)} MiB`;

export const shapeText = (dims) => `[${dims.join(', ')}]`;
