apiVersion: v1
kind: Service
metadata:
  name: trainyard-store
spec:
  selector: {app: trainyard-store}
  ports:
    - {name: http, port: 9000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: trainyard-store
spec:
  selector:
    matchLabels: {app: trainyard-store}
  template:
    metadata:
      labels: {app: trainyard-store}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: minio
          image: quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z
          # Each subdirectory of the data directory is a bucket.
          command: [sh, -c, "mkdir -p /data/store/trainyard && exec minio server --certs-dir /data/certs /data/store"]
          env:
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_UPDATE, value: "off"}
            - name: MINIO_ROOT_USER
              valueFrom: {secretKeyRef: {name: mlpipeline-minio-artifact, key: accesskey}}
            - name: MINIO_ROOT_PASSWORD
              valueFrom: {secretKeyRef: {name: mlpipeline-minio-artifact, key: secretkey}}
          readinessProbe:
            httpGet: {path: /minio/health/ready, port: 9000}
            periodSeconds: 2
          resources:
            requests: {cpu: 50m, memory: 256Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, emptyDir: {}}
