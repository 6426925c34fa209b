# Not run on a cluster. Put an Ingress with TLS in front of the Service.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: speechfleet-gateway
spec:
  replicas: 2
  selector:
    matchLabels: { app: speechfleet-gateway }
  template:
    metadata:
      labels: { app: speechfleet-gateway }
    spec:
      terminationGracePeriodSeconds: 90
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, runAsUser: 1000 }
      containers:
        - name: gateway
          image: speechfleet:cpu
          command: [speechfleet, gateway, --host, 0.0.0.0]
          envFrom:
            - configMapRef: { name: speechfleet }
            - secretRef: { name: speechfleet }
          ports:
            - { name: http, containerPort: 8470 }
          # If the gateway has a tls_certificate of its own, add `scheme: HTTPS` to both probes.
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          lifecycle:
            # SIGTERM gives calls in progress only 4 s, so wait first. The Service sends no new calls meanwhile.
            preStop:
              exec: { command: [sleep, "60"] }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
---
apiVersion: v1
kind: Service
metadata:
  name: speechfleet-gateway
spec:
  selector: { app: speechfleet-gateway }
  ports:
    - { name: http, port: 80, targetPort: http }
