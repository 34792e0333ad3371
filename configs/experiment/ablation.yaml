about: Which parts of lpca_gat count. Each method differs from the full one in one part.

graphs: [inception_v3, nasnet, pnasnet]
# Over PCIe one device is nearly the best plan for these models, which would hide every difference.
clusters: [4xV100-nvlink]
seeds: 3
budgets:
  - {seconds: 4}

baseline: lpca_gat
methods:
  lpca_gat:
    settings: &full {pretrained: false, refine: false}
    versus: [encoder_none, encoder_gat, encoder_lpca]
  # The decoder sees LPCA distances whatever the encoder, so a method without LPCA turns those off too.
  encoder_none: {placer: lpca_gat, settings: {<<: *full, encoder: none, position_features: false}}
  encoder_gat: {placer: lpca_gat, settings: {<<: *full, encoder: gat, position_features: false}}
  encoder_lpca: {placer: lpca_gat, settings: {<<: *full, encoder: lpca}}
  encoder_graphsage: {placer: lpca_gat, settings: {<<: *full, encoder: graphsage, position_features: false}}
  encoder_pgnn: {placer: lpca_gat, settings: {<<: *full, encoder: pgnn, position_features: false}}
  only_position_features: {placer: lpca_gat, settings: {<<: *full, encoder: none}}
  reading_literal: {placer: lpca_gat, settings: {<<: *full, reading: literal}}
  no_position_features: {placer: lpca_gat, settings: {<<: *full, position_features: false}}
  components_2: {placer: lpca_gat, settings: {<<: *full, components: 2}}
  components_32: {placer: lpca_gat, settings: {<<: *full, components: 32}}
  decoder_append: {placer: lpca_gat, settings: {<<: *full, decoder: append}}
  decoder_independent: {placer: lpca_gat, settings: {<<: *full, decoder: independent}}
  no_learned_order: {placer: lpca_gat, settings: {<<: *full, learned_order: false}}
  untrained: {placer: lpca_gat, settings: {<<: *full, learn: false}}
