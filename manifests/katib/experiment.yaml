# A Katib hyperparameter search. Before `kubectl apply`, set the container image, the output of prepare, and the store.
apiVersion: kubeflow.org/v1beta1
kind: Experiment
metadata:
  name: trainyard-resnet32
spec:
  objective:
    type: maximize
    objectiveMetricName: validation_accuracy
    additionalMetricNames: [train_loss]
  algorithm:
    algorithmName: tpe
  maxTrialCount: 12
  parallelTrialCount: 3
  maxFailedTrialCount: 3
  metricsCollectorSpec:
    collector:
      kind: StdOut
  parameters:
    - name: lr
      parameterType: double
      feasibleSpace: {min: "0.01", max: "0.5", distribution: logUniform}
    - name: smoothing
      parameterType: double
      feasibleSpace: {min: "0", max: "0.2"}
  trialTemplate:
    primaryContainerName: train
    trialParameters:
      - {name: lr, reference: lr}
      - {name: smoothing, reference: smoothing}
      - {name: trial, reference: "${trialSpec.Name}"}
    trialSpec:
      apiVersion: batch/v1
      kind: Job
      spec:
        backoffLimit: 2 # A new pod resumes the run.
        template:
          metadata:
            labels: {sidecar.istio.io/inject: "false"}
          spec:
            restartPolicy: Never
            containers:
              - name: train
                image: registry.invalid/trainyard:set-your-image
                # Katib joins these arguments into one shell command line, so they must not contain spaces.
                command:
                  - trainyard
                  - train
                  - --data=s3://mlpipeline/data/cifar10
                  - --out=s3://mlpipeline/katib/${trialParameters.trial}
                  - --recipe=resnet32
                  - --set=epochs=10
                  - --set=threads=2
                  - --set=optimizer.lr=${trialParameters.lr}
                  - --set=label_smoothing=${trialParameters.smoothing}
                env:
                  - {name: AWS_ENDPOINT_URL, value: "http://seaweedfs.kubeflow:8333"}
                  - name: AWS_ACCESS_KEY_ID
                    valueFrom: {secretKeyRef: {name: mlpipeline-minio-artifact, key: accesskey}}
                  - name: AWS_SECRET_ACCESS_KEY
                    valueFrom: {secretKeyRef: {name: mlpipeline-minio-artifact, key: secretkey}}
                resources:
                  requests: {cpu: "2", memory: 4Gi}
