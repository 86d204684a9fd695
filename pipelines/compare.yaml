# PIPELINE DEFINITION
# Name: compare-recipes
# Description: Trains several recipes in parallel, and compares their accuracy, robustness and cost.
# Inputs:
#    cpu: float [Default: 2.0]
#    dataset: str [Default: 'cifar10']
#    gpus: int [Default: 0.0]
#    image: str
#    max_workers: int [Default: 1.0]
#    memory: str [Default: '8Gi']
#    min_workers: int [Default: 1.0]
#    overrides: str [Default: '']
#    recipes: list [Default: ['speedrun', 'robust']]
#    source: str [Default: '']
#    store_secret: str [Default: '']
#    threat: str [Default: 'linf:8/255']
components:
  comp-attack:
    executorLabel: exec-attack
    inputDefinitions:
      artifacts:
        data:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: Output of prepare.
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: Output of evaluate or export.
      parameters:
        cpu:
          defaultValue: ''
          description: 'For the built-in pipelines: the CPU request of this task''s
            pod.'
          isOptional: true
          parameterType: STRING
        epsilon:
          defaultValue: ''
          description: 'Maximum perturbation norm, or a list of them, for pixel values
            in [0, 1]. Unset: 8/255 for linf, 0.5 for l2.'
          isOptional: true
          parameterType: STRING
        gpus:
          defaultValue: '0'
          description: Number of GPUs of this task's pod. If it is not 0, the task
            fails instead of falling back to the CPU.
          isOptional: true
          parameterType: STRING
        limit:
          defaultValue: 0.0
          description: Attack only the first `limit` test images.
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: ''
          description: 'For the built-in pipelines: the memory request of this task''s
            pod.'
          isOptional: true
          parameterType: STRING
        method:
          defaultValue: auto
          description: 'The attack: `auto`, `fgsm`, `pgd`, `apgd`, `apgd-targeted`
            or `square`.'
          isOptional: true
          parameterType: STRING
        network:
          defaultValue: ''
          description: Architecture of a plain state dict. To load a custom network,
            repeat its `package.module:function` here.
          isOptional: true
          parameterType: STRING
        norm:
          defaultValue: linf
          description: Norm that bounds the perturbation.
          isOptional: true
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: Any of the step's settings, as space-separated `key=value`
            pairs.
          isOptional: true
          parameterType: STRING
        store:
          defaultValue: ''
          description: 'Object store settings, if they differ from KFP''s: `store_endpoint=...
            store_secret=...`.'
          isOptional: true
          parameterType: STRING
        task_config:
          defaultValue: ''
          description: 'For the built-in pipelines: the task''s configuration as JSON.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        attack:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
  comp-compare:
    executorLabel: exec-compare
    inputDefinitions:
      artifacts:
        attacks:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: An output of attack for each model.
          isArtifactList: true
        data:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: Output of prepare.
        evaluations:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: An output of evaluate for each model.
          isArtifactList: true
      parameters:
        cpu:
          defaultValue: ''
          description: 'For the built-in pipelines: the CPU request of this task''s
            pod.'
          isOptional: true
          parameterType: STRING
        gpus:
          defaultValue: '0'
          description: Number of GPUs of this task's pod. If it is not 0, the task
            fails instead of falling back to the CPU.
          isOptional: true
          parameterType: STRING
        memory:
          defaultValue: ''
          description: 'For the built-in pipelines: the memory request of this task''s
            pod.'
          isOptional: true
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: Any of the step's settings, as space-separated `key=value`
            pairs.
          isOptional: true
          parameterType: STRING
        task_config:
          defaultValue: ''
          description: 'For the built-in pipelines: the task''s configuration as JSON.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        page:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        report:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
  comp-condition-1:
    dag:
      tasks:
        compare:
          cachingOptions: {}
          componentRef:
            name: comp-compare
          dependentTasks:
          - for-loop-2
          inputs:
            artifacts:
              attacks:
                taskOutputArtifact:
                  outputArtifactKey: pipelinechannel--attack-attack
                  producerTask: for-loop-2
              data:
                componentInputArtifact: pipelinechannel--prepare-data
              evaluations:
                taskOutputArtifact:
                  outputArtifactKey: pipelinechannel--evaluate-evaluation
                  producerTask: for-loop-2
            parameters:
              accelerator_count:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_gpus'']}}'
              base_image:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
              cpu:
                componentInputParameter: pipelinechannel--preflight-attack_cpu
              cpu_request:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_cpu'']}}'
              gpus:
                componentInputParameter: pipelinechannel--preflight-attack_gpus
              memory:
                componentInputParameter: pipelinechannel--preflight-attack_memory
              memory_request:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_memory'']}}'
              pipelinechannel--image:
                componentInputParameter: pipelinechannel--image
              pipelinechannel--preflight-attack_cpu:
                componentInputParameter: pipelinechannel--preflight-attack_cpu
              pipelinechannel--preflight-attack_gpus:
                componentInputParameter: pipelinechannel--preflight-attack_gpus
              pipelinechannel--preflight-attack_memory:
                componentInputParameter: pipelinechannel--preflight-attack_memory
              task_config:
                componentInputParameter: pipelinechannel--preflight-compare
          retryPolicy:
            backoffDuration: 1s
            backoffFactor: 2.0
            backoffMaxDuration: 2592000s
            maxRetryCount: 3
          taskInfo:
            name: compare
        for-loop-2:
          componentRef:
            name: comp-for-loop-2
          inputs:
            artifacts:
              pipelinechannel--prepare-data:
                componentInputArtifact: pipelinechannel--prepare-data
            parameters:
              pipelinechannel--image:
                componentInputParameter: pipelinechannel--image
              pipelinechannel--preflight-attack:
                componentInputParameter: pipelinechannel--preflight-attack
              pipelinechannel--preflight-attack_cpu:
                componentInputParameter: pipelinechannel--preflight-attack_cpu
              pipelinechannel--preflight-attack_gpus:
                componentInputParameter: pipelinechannel--preflight-attack_gpus
              pipelinechannel--preflight-attack_memory:
                componentInputParameter: pipelinechannel--preflight-attack_memory
              pipelinechannel--preflight-evaluate:
                componentInputParameter: pipelinechannel--preflight-evaluate
              pipelinechannel--preflight-evaluate_cpu:
                componentInputParameter: pipelinechannel--preflight-evaluate_cpu
              pipelinechannel--preflight-evaluate_gpus:
                componentInputParameter: pipelinechannel--preflight-evaluate_gpus
              pipelinechannel--preflight-evaluate_memory:
                componentInputParameter: pipelinechannel--preflight-evaluate_memory
              pipelinechannel--preflight-node_selector:
                componentInputParameter: pipelinechannel--preflight-node_selector
              pipelinechannel--preflight-tolerations:
                componentInputParameter: pipelinechannel--preflight-tolerations
              pipelinechannel--preflight-train:
                componentInputParameter: pipelinechannel--preflight-train
              pipelinechannel--prepare-location:
                componentInputParameter: pipelinechannel--prepare-location
              pipelinechannel--recipes:
                componentInputParameter: pipelinechannel--recipes
          parameterIterator:
            itemInput: pipelinechannel--recipes-loop-item
            items:
              inputParameter: pipelinechannel--recipes
          taskInfo:
            name: for-loop-2
    inputDefinitions:
      artifacts:
        pipelinechannel--prepare-data:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
      parameters:
        pipelinechannel--image:
          parameterType: STRING
        pipelinechannel--preflight-attack:
          parameterType: STRING
        pipelinechannel--preflight-attack_cpu:
          parameterType: STRING
        pipelinechannel--preflight-attack_gpus:
          parameterType: STRING
        pipelinechannel--preflight-attack_memory:
          parameterType: STRING
        pipelinechannel--preflight-compare:
          parameterType: STRING
        pipelinechannel--preflight-evaluate:
          parameterType: STRING
        pipelinechannel--preflight-evaluate_cpu:
          parameterType: STRING
        pipelinechannel--preflight-evaluate_gpus:
          parameterType: STRING
        pipelinechannel--preflight-evaluate_memory:
          parameterType: STRING
        pipelinechannel--preflight-node_selector:
          parameterType: STRUCT
        pipelinechannel--preflight-tolerations:
          parameterType: LIST
        pipelinechannel--preflight-train:
          parameterType: STRING
        pipelinechannel--prepare-location:
          parameterType: STRING
        pipelinechannel--recipes:
          parameterType: LIST
  comp-evaluate:
    executorLabel: exec-evaluate
    inputDefinitions:
      artifacts:
        data:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: Output of prepare.
        run:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: Output of train.
          isOptional: true
      parameters:
        checkpoints:
          defaultValue: all
          description: 'Checkpoints to evaluate, comma-separated: `all`, `latest`,
            a step, part of one file name, or a glob pattern.'
          isOptional: true
          parameterType: STRING
        cpu:
          defaultValue: ''
          description: 'For the built-in pipelines: the CPU request of this task''s
            pod.'
          isOptional: true
          parameterType: STRING
        fingerprint:
          defaultValue: ''
          description: Any text. Change it when the content behind an input changes,
            to invalidate KFP's cache.
          isOptional: true
          parameterType: STRING
        gpus:
          defaultValue: '0'
          description: Number of GPUs of this task's pod. If it is not 0, the task
            fails instead of falling back to the CPU.
          isOptional: true
          parameterType: STRING
        limit:
          defaultValue: 0.0
          description: 'Evaluate only the first `limit` images of each split. Unset:
            all images.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: ''
          description: 'For the built-in pipelines: the memory request of this task''s
            pod.'
          isOptional: true
          parameterType: STRING
        model:
          defaultValue: ''
          description: 'Instead of `run`: the URI of a run or a model, or `package.module:function`.'
          isOptional: true
          parameterType: STRING
        network:
          defaultValue: ''
          description: Architecture of a plain state dict. To load a custom network,
            repeat its `package.module:function` here.
          isOptional: true
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: Any of the step's settings, as space-separated `key=value`
            pairs.
          isOptional: true
          parameterType: STRING
        store:
          defaultValue: ''
          description: 'Object store settings, if they differ from KFP''s: `store_endpoint=...
            store_secret=...`.'
          isOptional: true
          parameterType: STRING
        task_config:
          defaultValue: ''
          description: 'For the built-in pipelines: the task''s configuration as JSON.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        confusion:
          artifactType:
            schemaTitle: system.ClassificationMetrics
            schemaVersion: 0.0.1
        evaluation:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
  comp-for-loop-2:
    dag:
      outputs:
        artifacts:
          pipelinechannel--attack-attack:
            artifactSelectors:
            - outputArtifactKey: attack
              producerSubtask: attack
          pipelinechannel--evaluate-evaluation:
            artifactSelectors:
            - outputArtifactKey: evaluation
              producerSubtask: evaluate
      tasks:
        attack:
          cachingOptions:
            enableCache: true
          componentRef:
            name: comp-attack
          dependentTasks:
          - evaluate
          inputs:
            artifacts:
              data:
                componentInputArtifact: pipelinechannel--prepare-data
              model:
                taskOutputArtifact:
                  outputArtifactKey: evaluation
                  producerTask: evaluate
            parameters:
              accelerator_count:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_gpus'']}}'
              base_image:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
              cpu:
                componentInputParameter: pipelinechannel--preflight-attack_cpu
              cpu_request:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_cpu'']}}'
              gpus:
                componentInputParameter: pipelinechannel--preflight-attack_gpus
              memory:
                componentInputParameter: pipelinechannel--preflight-attack_memory
              memory_request:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_memory'']}}'
              pipelinechannel--image:
                componentInputParameter: pipelinechannel--image
              pipelinechannel--preflight-attack_cpu:
                componentInputParameter: pipelinechannel--preflight-attack_cpu
              pipelinechannel--preflight-attack_gpus:
                componentInputParameter: pipelinechannel--preflight-attack_gpus
              pipelinechannel--preflight-attack_memory:
                componentInputParameter: pipelinechannel--preflight-attack_memory
              task_config:
                componentInputParameter: pipelinechannel--preflight-attack
          retryPolicy:
            backoffDuration: 1s
            backoffFactor: 2.0
            backoffMaxDuration: 2592000s
            maxRetryCount: 3
          taskInfo:
            name: attack
        evaluate:
          cachingOptions:
            enableCache: true
          componentRef:
            name: comp-evaluate
          dependentTasks:
          - train
          inputs:
            artifacts:
              data:
                componentInputArtifact: pipelinechannel--prepare-data
              run:
                taskOutputArtifact:
                  outputArtifactKey: run
                  producerTask: train
            parameters:
              accelerator_count:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--preflight-evaluate_gpus'']}}'
              base_image:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
              cpu:
                componentInputParameter: pipelinechannel--preflight-evaluate_cpu
              cpu_request:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--preflight-evaluate_cpu'']}}'
              gpus:
                componentInputParameter: pipelinechannel--preflight-evaluate_gpus
              memory:
                componentInputParameter: pipelinechannel--preflight-evaluate_memory
              memory_request:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--preflight-evaluate_memory'']}}'
              pipelinechannel--image:
                componentInputParameter: pipelinechannel--image
              pipelinechannel--preflight-evaluate_cpu:
                componentInputParameter: pipelinechannel--preflight-evaluate_cpu
              pipelinechannel--preflight-evaluate_gpus:
                componentInputParameter: pipelinechannel--preflight-evaluate_gpus
              pipelinechannel--preflight-evaluate_memory:
                componentInputParameter: pipelinechannel--preflight-evaluate_memory
              task_config:
                componentInputParameter: pipelinechannel--preflight-evaluate
          retryPolicy:
            backoffDuration: 1s
            backoffFactor: 2.0
            backoffMaxDuration: 2592000s
            maxRetryCount: 3
          taskInfo:
            name: evaluate
        train:
          cachingOptions:
            enableCache: true
          componentRef:
            name: comp-train
          inputs:
            parameters:
              base_image:
                runtimeValue:
                  constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
              data_location:
                componentInputParameter: pipelinechannel--prepare-location
              pipelinechannel--image:
                componentInputParameter: pipelinechannel--image
              recipe:
                componentInputParameter: pipelinechannel--recipes-loop-item
              task_config:
                componentInputParameter: pipelinechannel--preflight-train
          retryPolicy:
            backoffDuration: 1s
            backoffFactor: 2.0
            backoffMaxDuration: 2592000s
            maxRetryCount: 3
          taskInfo:
            name: train
    inputDefinitions:
      artifacts:
        pipelinechannel--prepare-data:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
      parameters:
        pipelinechannel--image:
          parameterType: STRING
        pipelinechannel--preflight-attack:
          parameterType: STRING
        pipelinechannel--preflight-attack_cpu:
          parameterType: STRING
        pipelinechannel--preflight-attack_gpus:
          parameterType: STRING
        pipelinechannel--preflight-attack_memory:
          parameterType: STRING
        pipelinechannel--preflight-evaluate:
          parameterType: STRING
        pipelinechannel--preflight-evaluate_cpu:
          parameterType: STRING
        pipelinechannel--preflight-evaluate_gpus:
          parameterType: STRING
        pipelinechannel--preflight-evaluate_memory:
          parameterType: STRING
        pipelinechannel--preflight-node_selector:
          parameterType: STRUCT
        pipelinechannel--preflight-tolerations:
          parameterType: LIST
        pipelinechannel--preflight-train:
          parameterType: STRING
        pipelinechannel--prepare-location:
          parameterType: STRING
        pipelinechannel--recipes:
          parameterType: LIST
        pipelinechannel--recipes-loop-item:
          parameterType: STRING
    outputDefinitions:
      artifacts:
        pipelinechannel--attack-attack:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          isArtifactList: true
        pipelinechannel--evaluate-evaluation:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          isArtifactList: true
  comp-preflight:
    executorLabel: exec-preflight
    inputDefinitions:
      parameters:
        cpu:
          description: CPU cores per worker.
          parameterType: NUMBER_DOUBLE
        dataset:
          description: cifar10, cifar100, smallnorb, sample (small and synthetic),
            or a custom dataset as folder or tfrecord.
          parameterType: STRING
        gpus:
          description: GPUs per worker. If positive, the evaluate and attack tasks
            also request one GPU each.
          parameterType: NUMBER_INTEGER
        max_workers:
          description: Maximum number of workers. Training scales up to this count
            as the cluster has capacity.
          parameterType: NUMBER_INTEGER
        memory:
          description: Memory per worker.
          parameterType: STRING
        min_accuracy:
          description: Fail the run, after the report, if the test accuracy is below
            this fraction.
          parameterType: NUMBER_DOUBLE
        min_balanced_accuracy:
          description: Fail the run, after the report, if the mean per-class accuracy
            is below this fraction.
          parameterType: NUMBER_DOUBLE
        min_class_accuracy:
          description: Fail the run, after the report, if the accuracy of any class
            is below this fraction.
          parameterType: NUMBER_DOUBLE
        min_robust_accuracy:
          description: Fail the run, after the report, if the accuracy under attack
            is below this fraction.
          parameterType: NUMBER_DOUBLE
        min_workers:
          description: Number of workers that must be running before training starts.
          parameterType: NUMBER_INTEGER
        model:
          description: The URI of a run, an export or a weights file; or package.module:function
            in the container image.
          parameterType: STRING
        overrides:
          description: The pipeline's `overrides`.
          parameterType: STRING
        parallel:
          description: Number of trials that train concurrently, each with separate
            workers.
          parameterType: NUMBER_INTEGER
        promotion:
          description: 'The condition for replacing the model in publish_to: not-worse,
            better, or force (without a comparison).'
          parameterType: STRING
        publish_to:
          description: 'The model repository that receives the export and the report
            if the gate passes. Empty: do not publish.'
          parameterType: STRING
        recipe:
          description: 'A built-in recipe (quick, robust, ...) or a YAML file. auto:
            speedrun up to 32x32 pixels, otherwise finetune.'
          parameterType: STRING
        recipes:
          description: The recipes to compare.
          parameterType: LIST
        resume_from:
          description: The URI of an earlier run's `run` artifact. Training resumes
            from the checkpoints of that run.
          parameterType: STRING
        search:
          description: 'Recipe keys to tune, such as optimizer.lr=0.01..1 label_smoothing=0,0.1.
            Empty: the learning rate.'
          parameterType: STRING
        source:
          description: 'The s3:// or minio:// URI of the data, or the URL of a mirror.
            Empty: the official CIFAR download.'
          parameterType: STRING
        store_secret:
          description: 'Secret with the object store''s accesskey and secretkey. Empty:
            the secret that Kubeflow Pipelines uses.'
          parameterType: STRING
        threat:
          description: 'The attack''s norm and epsilon: linf:8/255, l2:0.5, or for
            a curve linf:2/255,4/255,8/255. none: no attack.'
          parameterType: STRING
        trials:
          description: 'Number of trials. 0: one for each combination of the values,
            or 12 if the search contains a range.'
          parameterType: NUMBER_INTEGER
    outputDefinitions:
      artifacts:
        summary:
          artifactType:
            schemaTitle: system.Markdown
            schemaVersion: 0.0.1
      parameters:
        attack:
          parameterType: STRING
        attack_cpu:
          parameterType: STRING
        attack_gpus:
          parameterType: STRING
        attack_memory:
          parameterType: STRING
        baseline:
          parameterType: STRING
        baseline_cpu:
          parameterType: STRING
        baseline_gpus:
          parameterType: STRING
        baseline_memory:
          parameterType: STRING
        compare:
          parameterType: STRING
        evaluate:
          parameterType: STRING
        evaluate_cpu:
          parameterType: STRING
        evaluate_gpus:
          parameterType: STRING
        evaluate_memory:
          parameterType: STRING
        node_selector:
          parameterType: STRUCT
        prepare:
          parameterType: STRING
        prepare_cpu:
          parameterType: STRING
        prepare_memory:
          parameterType: STRING
        tolerations:
          parameterType: LIST
        train:
          parameterType: STRING
  comp-prepare:
    executorLabel: exec-prepare
    inputDefinitions:
      parameters:
        dataset:
          defaultValue: cifar10
          description: '`cifar10`, `cifar100`, `smallnorb`, `sample` (synthetic),
            or custom data as `folder`, `parquet` or `tfrecord`.'
          isOptional: true
          parameterType: STRING
        fingerprint:
          defaultValue: ''
          description: Any text. Change it when the content behind an input changes,
            to invalidate KFP's cache.
          isOptional: true
          parameterType: STRING
        image_size:
          defaultValue: 0.0
          description: 'Stored size in pixels, as `SIZE` or `HEIGHT,WIDTH`. Unset:
            the size of all images, or a square of up to 256.'
          isOptional: true
          parameterType: NUMBER_INTEGER
        overrides:
          defaultValue: ''
          description: Any of the step's settings, as space-separated `key=value`
            pairs.
          isOptional: true
          parameterType: STRING
        source:
          defaultValue: ''
          description: Directory, archive, file or bucket to read. CIFAR also accepts
            mirror URLs, and tries the sources in order.
          isOptional: true
          parameterType: STRING
        store:
          defaultValue: ''
          description: 'Object store settings, if they differ from KFP''s: `store_endpoint=...
            store_secret=...`.'
          isOptional: true
          parameterType: STRING
        task_config:
          defaultValue: ''
          description: 'For the built-in pipelines: the task''s configuration as JSON.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        data:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
      parameters:
        location:
          parameterType: STRING
  comp-train:
    executorLabel: exec-train
    inputDefinitions:
      artifacts:
        data:
          artifactType:
            schemaTitle: system.Dataset
            schemaVersion: 0.0.1
          description: Output of prepare. KFP copies the entire dataset into this
            pod, which `data_location` avoids.
          isOptional: true
      parameters:
        cpu:
          defaultValue: 2.0
          description: 'Kubernetes: CPU cores per worker.'
          isOptional: true
          parameterType: NUMBER_DOUBLE
        data_location:
          defaultValue: ''
          description: 'Instead of `data`: the `location` output of prepare.'
          isOptional: true
          parameterType: STRING
        fingerprint:
          defaultValue: ''
          description: Any text. Change it when the content behind an input changes,
            to invalidate KFP's cache.
          isOptional: true
          parameterType: STRING
        gpus:
          defaultValue: 0.0
          description: GPUs per worker, with one process per GPU. With `on=local`,
            0 still uses a GPU if one is available.
          isOptional: true
          parameterType: NUMBER_INTEGER
        memory:
          defaultValue: 8Gi
          description: 'Kubernetes: memory per worker, with a unit.'
          isOptional: true
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: Recipe keys and launch settings, such as `epochs=20 launch.queue=research`.
          isOptional: true
          parameterType: STRING
        recipe:
          defaultValue: auto
          description: A name from `trainyard recipes`, or a YAML file.
          isOptional: true
          parameterType: STRING
        store:
          defaultValue: ''
          description: 'Object store settings, if they differ from KFP''s: `store_endpoint=...
            store_secret=...`.'
          isOptional: true
          parameterType: STRING
        task_config:
          defaultValue: ''
          description: 'For the built-in pipelines: the task''s configuration as JSON.'
          isOptional: true
          parameterType: STRING
        workers:
          defaultValue: '1'
          description: 'Number of workers: `N`, or `MIN:MAX` to start with MIN and
            add workers as they become available.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        run:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-attack:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - attack
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef attack(\n    data: Input[Dataset],\n    model: Input[Model],\n\
          \    attack: Output[Artifact],\n    metrics: Output[Metrics],\n    method:\
          \ str = \"auto\",\n    norm: str = \"linf\",\n    epsilon: str = \"\",\n\
          \    limit: int = 0,\n    network: str = \"\",\n    overrides: str = \"\"\
          ,\n    store: str = \"\",\n    gpus: str = \"0\",\n    task_config: str\
          \ = \"\",\n    cpu: str = \"\",\n    memory: str = \"\",\n) -> None:\n \
          \   from trainyard.kubeflow import tasks\n\n    device = tasks.select_task_device(gpus)\n\
          \    if result := tasks.run_task(\"attack\", locals(), attack=method, device=device,\
          \ out=attack):\n        at_max_epsilon = result.results[-1].model_dump(include={\"\
          robust_accuracy\", \"epsilon\"})\n        clean_accuracy = result.clean_correct\
          \ / result.count\n        tasks.log_metrics(metrics, clean_accuracy=clean_accuracy,\
          \ images=result.count, **at_max_epsilon)\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          accelerator:
            resourceCount: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_gpus'']}}'
            resourceType: nvidia.com/gpu
            type: nvidia.com/gpu
          resourceCpuRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_cpu'']}}'
          resourceMemoryRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_memory'']}}'
    exec-compare:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - compare
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef compare(\n    data: Input[Dataset],\n    evaluations: Input[list[Model]],\n\
          \    attacks: Input[list[Artifact]],\n    report: Output[Artifact],\n  \
          \  page: Output[HTML],\n    overrides: str = \"\",\n    gpus: str = \"0\"\
          ,\n    task_config: str = \"\",\n    cpu: str = \"\",\n    memory: str =\
          \ \"\",\n) -> None:\n    from trainyard.kubeflow import tasks\n\n    tasks.run_task(\"\
          compare\", locals(), device=tasks.select_task_device(gpus), out=report)\n\
          \    tasks.write_html_artifact(report, page)\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          accelerator:
            resourceCount: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_gpus'']}}'
            resourceType: nvidia.com/gpu
            type: nvidia.com/gpu
          resourceCpuRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_cpu'']}}'
          resourceMemoryRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_memory'']}}'
    exec-evaluate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - evaluate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef evaluate(\n    data: Input[Dataset],\n    evaluation: Output[Model],\n\
          \    metrics: Output[Metrics],\n    confusion: Output[ClassificationMetrics],\n\
          \    run: Input[Model] = None,\n    model: str = \"\",\n    checkpoints:\
          \ str = \"all\",\n    limit: int = 0,\n    network: str = \"\",\n    overrides:\
          \ str = \"\",\n    store: str = \"\",\n    fingerprint: str = \"\",\n  \
          \  gpus: str = \"0\",\n    task_config: str = \"\",\n    cpu: str = \"\"\
          ,\n    memory: str = \"\",\n) -> None:\n    from trainyard.kubeflow import\
          \ tasks\n\n    device = tasks.select_task_device(gpus)\n    result = tasks.run_task(\"\
          evaluate\", locals(), run=run or model, device=device, out=evaluation)\n\
          \    tasks.log_metrics(metrics, **result.model_dump(include={\"accuracy\"\
          , \"tta_accuracy\", \"selected_step\"}))\n    tasks.log_confusion_matrix(confusion,\
          \ result)\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          accelerator:
            resourceCount: '{{$.inputs.parameters[''pipelinechannel--preflight-evaluate_gpus'']}}'
            resourceType: nvidia.com/gpu
            type: nvidia.com/gpu
          resourceCpuRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-evaluate_cpu'']}}'
          resourceMemoryRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-evaluate_memory'']}}'
    exec-preflight:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - preflight
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef preflight(summary: Output[Markdown], dataset: str, source: str,\
          \ recipe: str, recipes: list, search: str, trials: int, parallel: int, model:\
          \ str, threat: str, min_accuracy: float, min_balanced_accuracy: float, min_class_accuracy:\
          \ float, min_robust_accuracy: float, publish_to: str, promotion: str, min_workers:\
          \ int, max_workers: int, gpus: int, cpu: float, memory: str, store_secret:\
          \ str, resume_from: str, overrides: str) -> NamedTuple(\"Outputs\", [(\"\
          prepare\", str), (\"train\", str), (\"evaluate\", str), (\"attack\", str),\
          \ (\"baseline\", str), (\"compare\", str), (\"prepare_cpu\", str), (\"prepare_memory\"\
          , str), (\"evaluate_cpu\", str), (\"evaluate_memory\", str), (\"evaluate_gpus\"\
          , str), (\"attack_cpu\", str), (\"attack_memory\", str), (\"attack_gpus\"\
          , str), (\"baseline_cpu\", str), (\"baseline_memory\", str), (\"baseline_gpus\"\
          , str), (\"node_selector\", dict), (\"tolerations\", list)]):\n    parameters\
          \ = dict(locals())\n    from collections import namedtuple\n\n    from trainyard.kubeflow.preflight_task\
          \ import run_preflight_task\n\n    outputs = run_preflight_task(parameters.pop(\"\
          summary\"), parameters)\n    return namedtuple(\"Outputs\", outputs)(**outputs)\n\
          \n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.805306368
          resourceCpuRequest: 100m
          resourceMemoryRequest: 768Mi
    exec-prepare:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - prepare
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef prepare(\n    data: Output[Dataset],\n    dataset: str = \"cifar10\"\
          ,\n    source: str = \"\",\n    image_size: int = 0,\n    overrides: str\
          \ = \"\",\n    store: str = \"\",\n    fingerprint: str = \"\",\n    task_config:\
          \ str = \"\",\n) -> NamedTuple(\"Outputs\", [(\"location\", str)]):\n  \
          \  from trainyard.kubeflow import tasks\n\n    result = tasks.run_task(\"\
          prepare\", locals(), out=data)\n    data.metadata.update(dataset=result.name,\
          \ synthetic=result.synthetic, classes=len(result.classes), **result.splits)\n\
          \    return (data.uri,)\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          resourceCpuRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-prepare_cpu'']}}'
          resourceMemoryRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-prepare_memory'']}}'
    exec-train:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - train
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef train(\n    run: Output[Model],\n    metrics: Output[Metrics],\n\
          \    data: Input[Dataset] = None,\n    data_location: str = \"\",\n    recipe:\
          \ str = \"auto\",\n    workers: str = \"1\",\n    gpus: int = 0,\n    cpu:\
          \ float = 2.0,\n    memory: str = \"8Gi\",\n    overrides: str = \"\",\n\
          \    store: str = \"\",\n    fingerprint: str = \"\",\n    task_config:\
          \ str = \"\",\n) -> None:\n    from trainyard.kubeflow import tasks\n\n\
          \    result = tasks.run_task(\"train\", locals(), data=data or data_location,\
          \ out=run)\n    metric_names = {\"steps\", \"seconds\", \"images_per_second\"\
          , \"loss\", \"validation_accuracy\", \"dropped_steps\"}\n    tasks.log_metrics(metrics,\
          \ **result.model_dump(include=metric_names))\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.805306368
          resourceCpuRequest: 100m
          resourceMemoryRequest: 768Mi
pipelineInfo:
  description: Trains several recipes in parallel, and compares their accuracy, robustness
    and cost.
  name: compare-recipes
root:
  dag:
    tasks:
      condition-1:
        componentRef:
          name: comp-condition-1
        dependentTasks:
        - prepare
        inputs:
          artifacts:
            pipelinechannel--prepare-data:
              taskOutputArtifact:
                outputArtifactKey: data
                producerTask: prepare
          parameters:
            pipelinechannel--image:
              componentInputParameter: image
            pipelinechannel--preflight-attack:
              taskOutputParameter:
                outputParameterKey: attack
                producerTask: preflight
            pipelinechannel--preflight-attack_cpu:
              taskOutputParameter:
                outputParameterKey: attack_cpu
                producerTask: preflight
            pipelinechannel--preflight-attack_gpus:
              taskOutputParameter:
                outputParameterKey: attack_gpus
                producerTask: preflight
            pipelinechannel--preflight-attack_memory:
              taskOutputParameter:
                outputParameterKey: attack_memory
                producerTask: preflight
            pipelinechannel--preflight-compare:
              taskOutputParameter:
                outputParameterKey: compare
                producerTask: preflight
            pipelinechannel--preflight-evaluate:
              taskOutputParameter:
                outputParameterKey: evaluate
                producerTask: preflight
            pipelinechannel--preflight-evaluate_cpu:
              taskOutputParameter:
                outputParameterKey: evaluate_cpu
                producerTask: preflight
            pipelinechannel--preflight-evaluate_gpus:
              taskOutputParameter:
                outputParameterKey: evaluate_gpus
                producerTask: preflight
            pipelinechannel--preflight-evaluate_memory:
              taskOutputParameter:
                outputParameterKey: evaluate_memory
                producerTask: preflight
            pipelinechannel--preflight-node_selector:
              taskOutputParameter:
                outputParameterKey: node_selector
                producerTask: preflight
            pipelinechannel--preflight-tolerations:
              taskOutputParameter:
                outputParameterKey: tolerations
                producerTask: preflight
            pipelinechannel--preflight-train:
              taskOutputParameter:
                outputParameterKey: train
                producerTask: preflight
            pipelinechannel--prepare-location:
              taskOutputParameter:
                outputParameterKey: location
                producerTask: prepare
            pipelinechannel--recipes:
              componentInputParameter: recipes
        taskInfo:
          name: recipes
        triggerPolicy:
          condition: inputs.parameter_values['pipelinechannel--image'] != ''
      preflight:
        cachingOptions: {}
        componentRef:
          name: comp-preflight
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            cpu:
              componentInputParameter: cpu
            dataset:
              componentInputParameter: dataset
            gpus:
              componentInputParameter: gpus
            max_workers:
              componentInputParameter: max_workers
            memory:
              componentInputParameter: memory
            min_accuracy:
              runtimeValue:
                constant: 0.0
            min_balanced_accuracy:
              runtimeValue:
                constant: 0.0
            min_class_accuracy:
              runtimeValue:
                constant: 0.0
            min_robust_accuracy:
              runtimeValue:
                constant: 0.0
            min_workers:
              componentInputParameter: min_workers
            model:
              runtimeValue:
                constant: ''
            overrides:
              componentInputParameter: overrides
            parallel:
              runtimeValue:
                constant: 4.0
            pipelinechannel--image:
              componentInputParameter: image
            promotion:
              runtimeValue:
                constant: not-worse
            publish_to:
              runtimeValue:
                constant: ''
            recipe:
              runtimeValue:
                constant: ''
            recipes:
              componentInputParameter: recipes
            resume_from:
              runtimeValue:
                constant: ''
            search:
              runtimeValue:
                constant: ''
            source:
              componentInputParameter: source
            store_secret:
              componentInputParameter: store_secret
            threat:
              componentInputParameter: threat
            trials:
              runtimeValue:
                constant: 0.0
        retryPolicy:
          backoffDuration: 1s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: preflight
      prepare:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-prepare
        dependentTasks:
        - preflight
        inputs:
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            cpu_request:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-prepare_cpu'']}}'
            dataset:
              componentInputParameter: dataset
            memory_request:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-prepare_memory'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            pipelinechannel--preflight-prepare_cpu:
              taskOutputParameter:
                outputParameterKey: prepare_cpu
                producerTask: preflight
            pipelinechannel--preflight-prepare_memory:
              taskOutputParameter:
                outputParameterKey: prepare_memory
                producerTask: preflight
            source:
              componentInputParameter: source
            task_config:
              taskOutputParameter:
                outputParameterKey: prepare
                producerTask: preflight
        retryPolicy:
          backoffDuration: 1s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: prepare
  inputDefinitions:
    parameters:
      cpu:
        defaultValue: 2.0
        description: CPU cores per worker.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      dataset:
        defaultValue: cifar10
        description: cifar10, cifar100, smallnorb, sample (small and synthetic), or
          a custom dataset as folder or tfrecord.
        isOptional: true
        parameterType: STRING
      gpus:
        defaultValue: 0.0
        description: GPUs per worker. If positive, the evaluate and attack tasks also
          request one GPU each.
        isOptional: true
        parameterType: NUMBER_INTEGER
      image:
        description: The trainyard container image that you built and pushed.
        parameterType: STRING
      max_workers:
        defaultValue: 1.0
        description: Maximum number of workers. Training scales up to this count as
          the cluster has capacity.
        isOptional: true
        parameterType: NUMBER_INTEGER
      memory:
        defaultValue: 8Gi
        description: Memory per worker.
        isOptional: true
        parameterType: STRING
      min_workers:
        defaultValue: 1.0
        description: Number of workers that must be running before training starts.
        isOptional: true
        parameterType: NUMBER_INTEGER
      overrides:
        defaultValue: ''
        description: 'Other settings, as space-separated key=value pairs: epochs=20
          attack.limit=1000 launch.queue=research'
        isOptional: true
        parameterType: STRING
      recipes:
        defaultValue:
        - speedrun
        - robust
        description: The recipes to compare.
        isOptional: true
        parameterType: LIST
      source:
        defaultValue: ''
        description: 'The s3:// or minio:// URI of the data, or the URL of a mirror.
          Empty: the official CIFAR download.'
        isOptional: true
        parameterType: STRING
      store_secret:
        defaultValue: ''
        description: 'Secret with the object store''s accesskey and secretkey. Empty:
          the secret that Kubeflow Pipelines uses.'
        isOptional: true
        parameterType: STRING
      threat:
        defaultValue: linf:8/255
        description: 'The attack''s norm and epsilon: linf:8/255, l2:0.5, or for a
          curve linf:2/255,4/255,8/255. none: no attack.'
        isOptional: true
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
---
platforms:
  kubernetes:
    deploymentSpec:
      executors:
        exec-attack:
          nodeSelector:
            nodeSelectorJson:
              componentInputParameter: pipelinechannel--preflight-node_selector
          tolerations:
          - tolerationJson:
              componentInputParameter: pipelinechannel--preflight-tolerations
        exec-compare:
          nodeSelector:
            nodeSelectorJson:
              componentInputParameter: pipelinechannel--preflight-node_selector
          tolerations:
          - tolerationJson:
              componentInputParameter: pipelinechannel--preflight-tolerations
        exec-evaluate:
          nodeSelector:
            nodeSelectorJson:
              componentInputParameter: pipelinechannel--preflight-node_selector
          tolerations:
          - tolerationJson:
              componentInputParameter: pipelinechannel--preflight-tolerations
        exec-train:
          podMetadata:
            labels:
              trainyard/role: launcher
