"""Find speech in a recording, 32 ms at a time, with Silero VAD: python examples/stream_audio.py MODEL WAV"""

import argparse
import itertools
import wave
from collections.abc import Iterable, Iterator

import numpy as np

import strop

RATE, CHUNK, CONTEXT = 16_000, 512, 64


def chunks(path: str) -> Iterator[np.ndarray]:
    """Mono samples from -1 to 1, as a microphone would deliver them."""
    with wave.open(path) as recording:
        if (recording.getframerate(), recording.getsampwidth()) != (RATE, 2):
            raise SystemExit(f"{path} must hold 16-bit samples at {RATE} Hz")
        while data := recording.readframes(CHUNK):
            samples = np.frombuffer(data, np.int16).reshape(-1, recording.getnchannels()).mean(axis=1) / 32768
            yield np.pad(samples, (0, CHUNK - len(samples)))


def speech_probabilities(model: strop.Model, audio: Iterable[np.ndarray]) -> Iterator[float]:
    """This file hands its state to the caller. For one that keeps its own, use a `model.stream()` per recording."""
    state, window = np.zeros((2, 1, 128), np.float32), np.zeros(CONTEXT)
    for chunk in audio:
        window = np.concatenate([window[-CONTEXT:], chunk])
        probability, state = model(window[None], state, RATE)
        yield probability.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("recording")
    arguments = parser.parse_args()

    probabilities = speech_probabilities(strop.load(arguments.model, threads=1), chunks(arguments.recording))
    start = 0.0
    for is_speech, run in itertools.groupby(probability > 0.5 for probability in probabilities):
        end = start + sum(1 for _ in run) * CHUNK / RATE
        print(f"{start:7.2f} s to {end:7.2f} s  {'speech' if is_speech else 'no speech'}")
        start = end


if __name__ == "__main__":
    main()
