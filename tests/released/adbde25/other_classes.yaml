model:
  surrogate: {model: "tiny:Net", name: public, args: {seed: 0, classes: 6}, size: 16, mean: 0.5, std: 0.25}
  norm: l2
  epsilon: 1.5
data: {size: [16, 20]}
