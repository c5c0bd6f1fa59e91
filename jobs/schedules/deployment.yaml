# The watcher. Needs the image, ConfigMap and Secret of cronjob.yaml. It picks up an edit of the ConfigMap.
# To warm surges too, mount the live logs and add them to `logs.paths`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: preheat-watch
spec:
  # A second watcher would double the load on the database.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: preheat-watch }
  template:
    metadata:
      labels: { app: preheat-watch }
    spec:
      containers:
        - name: preheat
          image: registry.example/preheat:0.1.0
          args: [watch, /etc/preheat/shop.toml, --listen, "0.0.0.0:9464"]
          ports:
            - { name: metrics, containerPort: 9464 }
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
          envFrom:
            - secretRef: { name: preheat }
          volumeMounts:
            - { name: job, mountPath: /etc/preheat }
          resources:
            requests: { cpu: 100m, memory: 256Mi }
      volumes:
        - { name: job, configMap: { name: preheat } }
