# Run one training job on Kubernetes, with the KubeRay operator: kubectl apply -f examples/rayjob.yaml
# First fill in your image (see examples/Dockerfile), your bucket, and a service account that may write to it.
# This needs KubeRay 1.5.1 or later, for authOptions, and NVIDIA driver 580 or later on the GPU nodes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raypipe
spec:
  # KubeRay does not tell a job which pods it may launch, so the command sets device and stages.
  entrypoint: >-
    raypipe train model=openai-community/gpt2-xl data.preset=wikitext2 data.train=Salesforce/wikitext
    data.eval=Salesforce/wikitext device=cuda stages=4 checkpoint.minutes=10 out=s3://my-bucket/gpt2-xl
  backoffLimit: 2  # If the head node is lost, a new cluster resumes the run from `out`.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          serviceAccountName: raypipe
          containers:
            - name: head
              image: my-registry/raypipe:0.1.0
              # For a gated model: kubectl create secret generic huggingface --from-literal=token=YOUR_TOKEN
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: huggingface, key: token, optional: true}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: raypipe
            restartPolicy: Never
            containers:
              - name: worker
                image: my-registry/raypipe:0.1.0
                resources:
                  requests: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "4"}
                  limits: {cpu: "16", memory: 96Gi, nvidia.com/gpu: "4"}
