# RWKV-7 7.2b on NVIDIA cards, one for each worker. A card of 24 GB holds the whole model, so two make two replicas,
# and one serves while the other is replaced. Smaller cards share the layers among them.

model:
  # Replace COMMIT with the commit that `skein model pull 7.2b` prints. A size alone means the newest weights, so a
  # restart could change the model.
  name: 7.2b@COMMIT

timeouts:
  # A new node may have to start, pull the image and fetch 14 GB of weights.
  pipelineSeconds: 600

coordinator:
  resources:
    # It keeps up to 2 GiB of snapshots, and downloads the model to its disk.
    requests: { cpu: "2", memory: 6Gi, ephemeral-storage: 20Gi }

pools:
  cpu:
    enabled: false
  nvidia:
    backend: cuda
    replicas: 2
    resources:
      # While states move, they wait in the worker's host memory: 33 MiB each.
      requests: { cpu: "2", memory: 12Gi, ephemeral-storage: 20Gi }
      limits: { nvidia.com/gpu: 1 }
    weightCache:
      size: 16Gi
    tolerations:
      - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  # For AMD cards. Intel's resource is gpu.intel.com/i915. The pod needs the group of the nodes'
  # /dev/dri/renderD* in podSecurityContext.supplementalGroups.
  amd:
    enabled: false
    backend: wgpu
    resources:
      requests: { cpu: "2", memory: 12Gi }
      limits: { amd.com/gpu: 1 }
