version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # In the cluster, every stream of tensors has the same message, so that one reader serves them all. A follower passes
  # its clients' messages on to the leader as they are.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/skein]
    RPC_REQUEST_STANDARD_NAME: [proto/skein/cluster]
    RPC_RESPONSE_STANDARD_NAME: [proto/skein/cluster]
breaking:
  # The strictest rules: generated code must go on compiling, too. The baseline holds both protocols.
  use: [FILE]
