# Not run on a cluster. scaling.yaml sets the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: speechfleet-worker
spec:
  selector:
    matchLabels: { app: speechfleet-worker }
  # No surge, since a new pod would wait for the GPU that the old pod still has.
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 }
  template:
    metadata:
      labels: { app: speechfleet-worker }
    spec:
      # On SIGTERM a worker finishes the parts that it has begun. If it is killed first, those parts run elsewhere.
      terminationGracePeriodSeconds: 300
      # Lets the pod's init process reap the orphans that a replaced device process leaves.
      shareProcessNamespace: true
      # Service links would add SPEECHFLEET_GATEWAY_* variables, which are refused as misspelt settings.
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000 }
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: worker
          image: speechfleet:cuda
          # The gateway accepts jobs for every unit, so the worker serves them all. Only those in use are loaded.
          command: [speechfleet, worker]
          envFrom:
            - configMapRef: { name: speechfleet }
            - secretRef: { name: speechfleet }
          env:
            - { name: SPEECHFLEET_DEVICE, value: cuda }
          resources:
            requests: { cpu: "4", memory: 12Gi }
            # The worker sizes its threads and job processes by the CPU limit. With none, it would count the node's cores.
            limits: { cpu: "4", nvidia.com/gpu: 1 }
          volumeMounts:
            - { name: models, mountPath: /data }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: models
          persistentVolumeClaim: { claimName: speechfleet-models }
        # A pod's 64 MB of /dev/shm is too little for a function that passes tensors between processes.
        - name: shared-memory
          emptyDir: { medium: Memory, sizeLimit: 2Gi }
---
# Workers share this volume, so that a new worker needn't download or convert models.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: speechfleet-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: { storage: 50Gi }
