# Watches the events of RDMA adapters: kubectl patch daemonset tasktap --patch-file THIS_FILE
# It is privileged, because the device cgroup denies a hostPath of /dev/infiniband. The user is unchanged.
spec:
  template:
    spec:
      containers:
        - name: tasktap
          securityContext:
            privileged: true
            allowPrivilegeEscalation: true
