"""Summarise sensor readings with CuPy, whose arrays all come from cudamem's pool."""

import cupy as cp
import numpy as np

import cudamem as cm

cm.install("cupy")

SENSORS, SAMPLES = 8, 1 << 18
tones = 50 * np.arange(1, SENSORS + 1)[:, None]
noise = np.random.default_rng(0).normal(size=(SENSORS, SAMPLES))
waves = np.sin(2 * np.pi * tones * np.arange(SAMPLES) / SAMPLES)

readings = cp.asarray((waves + noise).astype("float32"))
strongest = cp.abs(cp.fft.rfft(readings)).argmax(axis=1)
percentile = cp.sort(readings, axis=1)[:, SAMPLES * 99 // 100]

for sensor, (tone, level) in enumerate(zip(strongest.get(), percentile.get(), strict=True)):
    print(f"sensor {sensor}: strongest at {tone} cycles, 99th percentile {level:.2f}")
print(cm.get_pool().report())
