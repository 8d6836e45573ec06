# Admix on the ensemble of vision transformers, at the paper's tuned values for 100 steps. Add --print_config to see them.
preset: paper/ens_vits/U100
model:
  surrogate: ens_vits
  transform: Admix
  steps: 100
