# Admix on ResNet-50, at the paper's tuned values for 10 steps. Add --print_config to see them.
preset: paper/r50/U10
model:
  surrogate: r50
  transform: Admix
  steps: 10
