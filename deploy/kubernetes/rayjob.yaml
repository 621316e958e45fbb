# One job on a cluster that grows from nothing and is deleted at the end. Needs KubeRay 1.6 or later.
#   kubectl create configmap prestomap-job --from-file=job.yaml --from-file=region.gpkg --from-file=fields.gpkg
#   kubectl create secret generic prestomap-storage --from-env-file=STORAGE_KEYS
#   kubectl apply -f rayjob.yaml
# A ConfigMap holds 1 MB. For larger label files, mount another volume at /job.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: prestomap
spec:
  entrypoint: prestomap run /job/job.yaml
  backoffLimit: 3  # Each new attempt carries on where the last one stopped.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 120}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:  # The driver runs here, so it tolerates no spot node.
          securityContext: &unprivileged {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: ray
              image: &image example.org/prestomap:0.1.0
              envFrom: &storage
                - secretRef: {name: prestomap-storage}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              volumeMounts:
                - {name: job, mountPath: /job, readOnly: true}
          volumes:
            - name: job
              configMap: {name: prestomap-job}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 100
        rayStartParams: {}
        template:
          spec:
            securityContext: *unprivileged
            tolerations: &spot
              - {key: cloud.google.com/gke-spot, operator: Exists}
              - {key: kubernetes.azure.com/scalesetpriority, operator: Exists}
              - {key: karpenter.sh/capacity-type, operator: Exists}
              - {key: nvidia.com/gpu, operator: Exists}
            containers:
              - name: ray
                image: *image
                envFrom: *storage
                resources:
                  limits: {cpu: "15", memory: 56Gi}
      - groupName: gpu  # It starts only for a job with `compute: {gpu: true}`.
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            securityContext: *unprivileged
            tolerations: *spot
            containers:
              - name: ray
                image: *image
                envFrom: *storage
                resources:
                  limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}
