model:
  surrogate:
    - {model: "tiny:Net", name: net0, args: {seed: 0}, size: 16, mean: 0.5, std: 0.25}
    - {model: "tiny:Net", name: net4, args: {seed: 4}, size: 16, mean: 0.5, std: 0.25}
  ensemble: alternate
  steps: 4
  epsilon: 12/255
  step_size: 0.5eps
  loss: {class_path: Margin, init_args: {temperature: 4}}
  update_rule: {class_path: VarianceTuning}
  transform: {class_path: BSR, init_args: {blocks: 2, degrees: 20}}
zoo:
  extra:
    - {model: "tiny:Net", name: net0, args: {seed: 0}, size: 16, mean: 0.5, std: 0.25}
    - {model: "tiny:Net", name: alias, args: {seed: 2}, size: 16, mean: 0.5, std: 0.25}
    - {model: "tiny:Net", name: trained, checkpoint: net6.pt, size: 16, mean: 0.5, std: 0.25}
    - {model: "victims:create_predictor", name: service, args: {seed: 5}, size: 16, mean: 0, std: 1, classes: 4}
  defence: jpeg:75+bits:4
