version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # Between coordinator and workers, every stream of tensors has the same message, so that one reader serves them all.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/skein/cluster]
    RPC_REQUEST_STANDARD_NAME: [proto/skein/cluster]
    RPC_RESPONSE_STANDARD_NAME: [proto/skein/cluster]
breaking:
  # The strictest rules: generated code must go on compiling, too. The baseline holds only the public `skein.v1`.
  use: [FILE]
