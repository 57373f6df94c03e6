# Runs the Lina agent as a sidecar. The application connects to http://127.0.0.1:5462. It needs no
# token if both containers run as the same user.
#
# The spool (the log of unconfirmed messages) is only as durable as its volume. Choose the
# durability by workload type:
#
#   StatefulSet with a volume claim (this file)   durability = "disk"
#   Deployment with no persistent volume          durability = "broker"
#
# "broker" uses no spool: a send waits for the broker's confirm, and fails if the broker is down.
# "disk" on an emptyDir survives a container restart, but an eviction loses the spooled messages.
# Before you scale a StatefulSet down, check that the spools of the pods to be removed are empty.
apiVersion: v1
kind: ConfigMap
metadata:
  name: lina
data:
  lina.toml: |
    data = "/var/lib/lina"
    durability = "disk"

    [targets.main]
    broker = { env = "BROKER_URL" }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shop
spec:
  serviceName: shop
  selector:
    matchLabels: { app: shop }
  template:
    metadata:
      labels: { app: shop }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      terminationGracePeriodSeconds: 60
      # An init container with restartPolicy: Always starts before the application and stops after it.
      initContainers:
        - name: lina
          image: lina # replace with an image that contains the lina binary and curl
          restartPolicy: Always
          command: [lina, agent, --config, /etc/lina/lina.toml]
          env:
            - name: BROKER_URL
              valueFrom:
                secretKeyRef: { name: broker, key: url }
          # An httpGet probe cannot reach the agent, which listens only on loopback.
          startupProbe:
            exec:
              command: [curl, --fail, --silent, "http://127.0.0.1:5462/healthz"]
            periodSeconds: 1
            failureThreshold: 30
          volumeMounts:
            - { name: settings, mountPath: /etc/lina }
            - { name: spool, mountPath: /var/lib/lina }
      containers:
        - name: shop
          image: shop
      volumes:
        - name: settings
          configMap: { name: lina }
  volumeClaimTemplates:
    - metadata:
        name: spool
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 4Gi }
