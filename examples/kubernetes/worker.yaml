# Not run on a cluster. It has no `replicas`, since scaling.yaml sets that.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: speechfleet-worker
spec:
  selector:
    matchLabels: { app: speechfleet-worker }
  # A second copy would wait for a GPU that the first still has.
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app: speechfleet-worker }
    spec:
      # On SIGTERM a worker finishes the parts that it has begun. If it is killed first, they run elsewhere.
      terminationGracePeriodSeconds: 300
      # The pod's own first process then collects the children that a replaced child leaves.
      shareProcessNamespace: true
      # A service named speechfleet-gateway would add variables that are refused as misspelt settings.
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: worker
          image: speechfleet:cuda
          command: [speechfleet, worker, --units, "asr,asr-parakeet,diarize,tts"]
          envFrom:
            - configMapRef: { name: speechfleet }
            - secretRef: { name: speechfleet }
          env:
            - { name: SPEECHFLEET_DEVICE, value: cuda }
          resources:
            requests: { cpu: "4", memory: 12Gi }
            limits: { nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: models, mountPath: /data }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: speechfleet-models }
---
# Shared, so that a new worker downloads and converts nothing.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: speechfleet-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 50Gi }
