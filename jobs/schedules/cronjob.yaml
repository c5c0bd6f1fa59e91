# Needs an image whose entry point is preheat, a ConfigMap with shop.toml, and a Secret with DATABASE_URL,
# REDIS_URL and the AWS variables. The job's `store` and `logs.paths` are s3:// URLs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: preheat-night
spec:
  schedule: "17 3 * * *"
  timeZone: Europe/Berlin
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      activeDeadlineSeconds: 7200
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # A retry does not help after a usage error, a warning or a held lock.
          - action: FailJob
            onExitCodes: { operator: In, values: [2, 3, 4] }
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: preheat
              image: registry.example/preheat:0.1.0
              args: [run, /etc/preheat/shop.toml]
              envFrom:
                - secretRef: { name: preheat }
              volumeMounts:
                - { name: job, mountPath: /etc/preheat }
              resources:
                requests: { cpu: "1", memory: 512Mi }
          volumes:
            - { name: job, configMap: { name: preheat } }
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: preheat-peak
spec:
  schedule: "45 18 * * *"
  timeZone: Europe/Berlin
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      activeDeadlineSeconds: 7200
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # A retry does not help after a usage error, a warning or a held lock.
          - action: FailJob
            onExitCodes: { operator: In, values: [2, 3, 4] }
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: preheat
              image: registry.example/preheat:0.1.0
              args: [load, /etc/preheat/shop.toml]
              envFrom:
                - secretRef: { name: preheat }
              volumeMounts:
                - { name: job, mountPath: /etc/preheat }
              resources:
                requests: { cpu: "1", memory: 512Mi }
          volumes:
            - { name: job, configMap: { name: preheat } }
