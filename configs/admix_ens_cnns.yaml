# Admix on the ensemble of ResNets, at the paper's tuned values for 100 steps. Add --print_config to see them.
preset: paper/ens_cnns/U100
model:
  surrogate: ens_cnns
  transform: Admix
  steps: 100
