agents:
  actor:
    state_net_params:
      image_net_params: {channels: [2, 2], use_bias: True, use_normalization: True}
  critic:
    state_action_net_params:
      image_net_params: {channels: [2, 2], use_bias: True, use_normalization: True}
      action_net_params: {features: [4]}
