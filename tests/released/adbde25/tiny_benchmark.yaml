attacks:
  - mi
  - {config: bsr, name: Blocks, model.transform.blocks: 2}
surrogates:
  - {model: "tiny:Net", name: net0, args: {seed: 0}, size: 16, mean: 0.5, std: 0.25}
seeds: [0, 1]
gradients: [2, 4]
data: {source: data, size: 16, limit: 4}
zoo:
  validation: none
  test:
    - {model: "tiny:Net", name: net2, args: {seed: 2}, size: 16, mean: 0.5, std: 0.25}
    - {model: "tiny:Net", name: net3, args: {seed: 3}, size: 16, mean: 0.5, std: 0.25}
trainer: {accelerator: cpu}
