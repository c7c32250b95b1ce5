# Watches Xids, ECC errors and NVLinks: kubectl patch daemonset tasktap --patch-file THIS_FILE
# NVIDIA's container runtime adds NVML and the GPUs. Requesting nvidia.com/gpu would take them from the jobs.
spec:
  template:
    spec:
      runtimeClassName: nvidia
      containers:
        - name: tasktap
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
