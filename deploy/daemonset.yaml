apiVersion: v1
kind: ConfigMap
metadata:
  name: tasktap
data:
  tasktap.toml: |
    sources = ["feed"]
    feed_group = "tasktap"
    sysfs = "/host/sys"
    metrics = "0.0.0.0:19464"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: tasktap
  labels:
    app.kubernetes.io/name: tasktap
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: tasktap
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tasktap
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "19464"
    spec:
      nodeSelector:
        tasktap: enabled
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
        - {key: huawei.com/Ascend910, operator: Exists, effect: NoSchedule}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsUser: 19464
        runAsGroup: 19464
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet creates host directories as root, and tasktap uses only those that it owns. The feed's
        # directory is created here, because a job's pod could otherwise create it after the chown.
        - name: own-run-directory
          image: tasktap:0.1.0
          command:
            - sh
            - -ec
            - |
              mkdir -p /run/tasktap/tasktap.feed
              chown --recursive --no-dereference "$OWNER" /run/tasktap
          env:
            - {name: OWNER, value: "19464:19464"}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE]}
          resources:
            limits: {cpu: 100m, memory: 64Mi}
          volumeMounts:
            - {name: run, mountPath: /run/tasktap}
      containers:
        - name: tasktap
          image: tasktap:0.1.0
          args: [run, --config, /etc/tasktap/tasktap.toml]
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          ports:
            - {name: metrics, containerPort: 19464}
          # The first start on a node compiles.
          startupProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 60
          # Not /health: a restart would not cure a busy device or a loss.
          livenessProbe:
            httpGet: {path: /live, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {cpu: "1", memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/tasktap, readOnly: true}
            - {name: run, mountPath: /run/tasktap}
            - {name: cache, mountPath: /var/cache/tasktap}
            - {name: tmp, mountPath: /tmp}
            - {name: sysfs, mountPath: /host/sys, readOnly: true}
      volumes:
        - name: config
          configMap: {name: tasktap}
        - name: run
          hostPath: {path: /run/tasktap, type: DirectoryOrCreate}
        - name: sysfs
          hostPath: {path: /sys, type: Directory}
        - name: cache
          emptyDir: {sizeLimit: 256Mi}
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
