# The attack of mix.yaml, aimed at a random class for each image, at 200 gradients. See docs/results.md.
base: mix.yaml
model:
  surrogate: r50
  target: random
  steps: 200
