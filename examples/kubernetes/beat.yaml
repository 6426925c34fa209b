# Not run on a cluster.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: speechfleet-beat
spec:
  replicas: 1
  selector:
    matchLabels: { app: speechfleet-beat }
  template:
    metadata:
      labels: { app: speechfleet-beat }
    spec:
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000 }
      containers:
        - name: beat
          image: speechfleet:cpu
          command: [speechfleet, beat]
          envFrom:
            - configMapRef: { name: speechfleet }
            - secretRef: { name: speechfleet }
          resources:
            requests: { cpu: 20m, memory: 128Mi }
