# Reads Ascend devices from the driver: kubectl patch daemonset tasktap --patch-file THIS_FILE
# It must be both privileged and root: the driver gives any other container exclusive use of the devices.
spec:
  template:
    spec:
      containers:
        - name: tasktap
          args: [run, ascend, feed, --config, /etc/tasktap/tasktap.toml]
          env:
            - name: LD_LIBRARY_PATH
              value: /usr/local/Ascend/driver/lib64/driver:/usr/local/Ascend/driver/lib64/common
          securityContext:
            privileged: true
            allowPrivilegeEscalation: true
            capabilities: null
            runAsNonRoot: false
            runAsUser: 0
          volumeMounts:
            - {name: driver, mountPath: /usr/local/Ascend/driver, readOnly: true}
      initContainers:
        - name: own-run-directory
          env:
            - {name: OWNER, value: "0:19464"}
      volumes:
        - name: driver
          hostPath: {path: /usr/local/Ascend/driver, type: Directory}
