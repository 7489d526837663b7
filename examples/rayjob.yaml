# Fine-tunes on GPU nodes that KubeRay's autoscaler adds, with the data and the result in S3.
#
# Build IMAGE from rayproject/ray of the version below, with Ferrule's core, ep-cpu, simt, ep-cuda and
# ep-training[torch]. The secret `store` has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Then:
#
#     kubectl apply --dry-run=server -f rayjob.yaml && kubectl apply -f rayjob.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ferrule-finetune
spec:
  entrypoint: >-
    ferrule finetune HuggingFaceTB/SmolLM2-1.7B --data s3://BUCKET/train.jsonl --out s3://BUCKET/run
    --provider cuda --workers 8 --min-workers 4 --cluster-timeout 1800 --resume
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The head exports the model and writes the result, but holds no worker.
      template:
        spec:
          containers:
            - name: head
              image: IMAGE
              envFrom:
                - secretRef:
                    name: store
              resources:
                limits: { cpu: "4", memory: 16Gi, ephemeral-storage: 100Gi }
    workerGroupSpecs:
      - groupName: gpus
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 120 # For a step and a checkpoint.
            containers:
              - name: worker
                image: IMAGE
                envFrom:
                  - secretRef:
                      name: store
                resources:
                  limits: { cpu: "4", memory: 16Gi, ephemeral-storage: 50Gi, nvidia.com/gpu: "1" }
