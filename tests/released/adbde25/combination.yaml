model:
  transform:
    class_path: Chain
    init_args:
      members:
        - {class_path: Noise}
        - class_path: OneOf
          init_args:
            members:
              - {class_path: BSR, init_args: {blocks: 2, degrees: 20}}
              - {class_path: Noise}
