model:
  surrogate: {model: "tiny:Net", name: net0, args: {seed: 0}, size: 16, mean: 0.5, std: 0.25}
  transform: Noise
  steps: 3
  copies: 2
data: {source: data, size: 16}
zoo:
  validation:
    - {model: "tiny:Net", name: net1, args: {seed: 1}, size: 16, mean: 0.5, std: 0.25}
  test:
    - {model: "tiny:Net", name: net2, args: {seed: 2}, size: 16, mean: 0.5, std: 0.25}
    - {model: "tiny:Net", name: net3, args: {seed: 3}, size: 16, mean: 0.5, std: 0.25}
trainer: {accelerator: cpu}
