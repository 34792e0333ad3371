about: An encoder of your own against LPCA-GAT, both pretrained alike and tested on unseen models.

graphs: [nasnet, pnasnet]
clusters: [4xV100-nvlink]
seeds: 3                     # each method is pretrained once for each
budgets: [{seconds: 5}]      # a cap: `pretrained` makes a few greedy passes, with no learning and no search

baseline: lpca_gat
methods:
  lpca_gat:
    placer: pretrained
    # Keys of `laplacer train`. A short run: the shipped policy had 10,000 steps on 1,500 problems.
    pretrain:
      steps: 200
      problems: 40
      graphs: [resnet50, vgg16, inception_v3]
      families: [branches, residual, towers, nested, layered, long_skips]  # none is a searched cell, as NASNet's are
  gine:
    placer: pretrained
    pretrain: ${experiment.methods.lpca_gat.pretrain}
    settings:
      encoder: {_target_: own_encoder.Gine, _partial_: true}
