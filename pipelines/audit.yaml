# PIPELINE DEFINITION
# Name: audit
# Description: Evaluates, attacks and exports an existing run or model.
# Inputs:
#    dataset: str [Default: 'cifar10']
#    gpus: int [Default: 0.0]
#    image: str
#    min_accuracy: float [Default: 0.0]
#    min_balanced_accuracy: float [Default: 0.0]
#    min_class_accuracy: float [Default: 0.0]
#    min_robust_accuracy: float [Default: 0.0]
#    model: str
#    overrides: str [Default: '']
#    promotion: str [Default: 'not-worse']
#    publish_to: str [Default: '']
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
  comp-baseline:
    executorLabel: exec-baseline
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
          defaultValue: ''
          description: 'For the built-in pipelines: the CPU request of this task''s
            pod.'
          isOptional: true
          parameterType: STRING
        data_location:
          defaultValue: ''
          description: 'Instead of `data`: the `location` output of prepare.'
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
        production:
          description: The model repository that publish writes to, which may be empty.
            Disable caching for this task.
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
        baseline:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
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
  comp-export:
    executorLabel: exec-export
    inputDefinitions:
      artifacts:
        model:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: Output of evaluate.
      parameters:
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
        task_config:
          defaultValue: ''
          description: 'For the built-in pipelines: the task''s configuration as JSON.'
          isOptional: true
          parameterType: STRING
        tensors:
          defaultValue: ''
          description: Also write the tensors whose names match these glob patterns
            or substrings. A leading `!` excludes matches.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        export:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
  comp-gate:
    executorLabel: exec-gate
    inputDefinitions:
      artifacts:
        export:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: 'With `publish_to`: output of export.'
          isOptional: true
        report:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: Output of report.
      parameters:
        publish_to:
          defaultValue: ''
          description: A model repository to publish to if the gate passes. If set,
            disable caching for this task.
          isOptional: true
          parameterType: STRING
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
  comp-report:
    executorLabel: exec-report
    inputDefinitions:
      artifacts:
        attack:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: Output of attack.
          isOptional: true
        baseline:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: Output of baseline, to compare the model with production.
          isOptional: true
        evaluation:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: Output of evaluate.
        export:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: Output of export.
          isOptional: true
      parameters:
        gate_task:
          defaultValue: ''
          description: 'For the built-in pipelines: the task to skip if the model
            passes and `publish_to` is empty.'
          isOptional: true
          parameterType: STRING
        min_accuracy:
          defaultValue: 0.0
          description: Minimum test accuracy to pass the gate, as a fraction.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        min_balanced_accuracy:
          defaultValue: 0.0
          description: Minimum mean per-class test accuracy to pass the gate, as a
            fraction.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        min_class_accuracy:
          defaultValue: 0.0
          description: Minimum test accuracy of every class to pass the gate, as a
            fraction.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        min_robust_accuracy:
          defaultValue: 0.0
          description: Minimum robust accuracy at the largest epsilon to pass the
            gate, as a fraction.
          isOptional: true
          parameterType: NUMBER_DOUBLE
        overrides:
          defaultValue: ''
          description: Any of the step's settings, as space-separated `key=value`
            pairs.
          isOptional: true
          parameterType: STRING
        promotion:
          defaultValue: not-worse
          description: Condition for replacing the published model. `force` overrides
            the comparison, but not the thresholds.
          isOptional: true
          parameterType: STRING
        publish_to:
          defaultValue: ''
          description: 'For the built-in pipelines: the model repository that `gate_task`
            publishes to.'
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
      parameters:
        Output:
          parameterType: STRING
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
    exec-baseline:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - baseline
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef baseline(\n    baseline: Output[Artifact],\n    production: str,\n\
          \    data: Input[Dataset] = None,\n    data_location: str = \"\",\n    norm:\
          \ str = \"linf\",\n    epsilon: str = \"\",\n    limit: int = 0,\n    overrides:\
          \ str = \"\",\n    store: str = \"\",\n    gpus: str = \"0\",\n    task_config:\
          \ str = \"\",\n    cpu: str = \"\",\n    memory: str = \"\",\n) -> None:\n\
          \    from trainyard.kubeflow import tasks\n\n    device = tasks.select_task_device(gpus)\n\
          \    tasks.run_task(\"baseline\", locals(), data=data or data_location,\
          \ device=device, out=baseline)\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          accelerator:
            resourceCount: '{{$.inputs.parameters[''pipelinechannel--preflight-baseline_gpus'']}}'
            resourceType: nvidia.com/gpu
            type: nvidia.com/gpu
          resourceCpuRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-baseline_cpu'']}}'
          resourceMemoryRequest: '{{$.inputs.parameters[''pipelinechannel--preflight-baseline_memory'']}}'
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
    exec-export:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - export
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef export(\n    model: Input[Model],\n    export: Output[Model],\n\
          \    tensors: str = \"\",\n    network: str = \"\",\n    overrides: str\
          \ = \"\",\n    task_config: str = \"\",\n) -> None:\n    from trainyard.kubeflow\
          \ import tasks\n\n    result = tasks.run_task(\"export\", locals(), out=export)\n\
          \    export.metadata.update(parameters=result.parameters, step=result.step)\n\
          \n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.805306368
          resourceCpuRequest: 100m
          resourceMemoryRequest: 768Mi
    exec-gate:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - gate
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef gate(report: Input[Artifact], export: Input[Model] = None, publish_to:\
          \ str = \"\") -> None:\n    from trainyard.kubeflow import tasks\n\n   \
          \ if publish_to:  # The publish step enforces the gate first.\n        tasks.run_task(\"\
          publish\", locals(), to=publish_to, store=\"\")\n    else:\n        tasks.run_task(\"\
          gate\", locals())\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.805306368
          resourceCpuRequest: 100m
          resourceMemoryRequest: 768Mi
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
    exec-report:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - report
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef report(\n    evaluation: Input[Model],\n    report: Output[Artifact],\n\
          \    page: Output[HTML],\n    attack: Input[Artifact] = None,\n    export:\
          \ Input[Model] = None,\n    baseline: Input[Artifact] = None,\n    promotion:\
          \ str = \"not-worse\",\n    min_accuracy: float = 0.0,\n    min_balanced_accuracy:\
          \ float = 0.0,\n    min_class_accuracy: float = 0.0,\n    min_robust_accuracy:\
          \ float = 0.0,\n    overrides: str = \"\",\n    task_config: str = \"\"\
          ,\n    gate_task: str = \"\",\n    publish_to: str = \"\",\n) -> str:\n\
          \    from trainyard.kubeflow import tasks\n\n    result = tasks.run_task(\"\
          report\", locals(), out=report)\n    tasks.write_html_artifact(report, page)\n\
          \    if result.passed and not publish_to:\n        tasks.skip_downstream_task(gate_task,\
          \ report)\n    return \"passed\" if result.passed else \"failed\"\n\n"
        image: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
        resources:
          cpuRequest: 0.1
          memoryRequest: 0.805306368
          resourceCpuRequest: 100m
          resourceMemoryRequest: 768Mi
pipelineInfo:
  description: Evaluates, attacks and exports an existing run or model.
  name: audit
root:
  dag:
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
              taskOutputArtifact:
                outputArtifactKey: data
                producerTask: prepare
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
              taskOutputParameter:
                outputParameterKey: attack_cpu
                producerTask: preflight
            cpu_request:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_cpu'']}}'
            gpus:
              taskOutputParameter:
                outputParameterKey: attack_gpus
                producerTask: preflight
            memory:
              taskOutputParameter:
                outputParameterKey: attack_memory
                producerTask: preflight
            memory_request:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-attack_memory'']}}'
            pipelinechannel--image:
              componentInputParameter: image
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
            task_config:
              taskOutputParameter:
                outputParameterKey: attack
                producerTask: preflight
        retryPolicy:
          backoffDuration: 1s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: attack
      baseline:
        cachingOptions: {}
        componentRef:
          name: comp-baseline
        dependentTasks:
        - prepare
        inputs:
          parameters:
            accelerator_count:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-baseline_gpus'']}}'
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            cpu:
              taskOutputParameter:
                outputParameterKey: baseline_cpu
                producerTask: preflight
            cpu_request:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-baseline_cpu'']}}'
            data_location:
              taskOutputParameter:
                outputParameterKey: location
                producerTask: prepare
            gpus:
              taskOutputParameter:
                outputParameterKey: baseline_gpus
                producerTask: preflight
            memory:
              taskOutputParameter:
                outputParameterKey: baseline_memory
                producerTask: preflight
            memory_request:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-baseline_memory'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            pipelinechannel--preflight-baseline_cpu:
              taskOutputParameter:
                outputParameterKey: baseline_cpu
                producerTask: preflight
            pipelinechannel--preflight-baseline_gpus:
              taskOutputParameter:
                outputParameterKey: baseline_gpus
                producerTask: preflight
            pipelinechannel--preflight-baseline_memory:
              taskOutputParameter:
                outputParameterKey: baseline_memory
                producerTask: preflight
            production:
              componentInputParameter: publish_to
            task_config:
              taskOutputParameter:
                outputParameterKey: baseline
                producerTask: preflight
        retryPolicy:
          backoffDuration: 1s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: baseline
      evaluate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-evaluate
        dependentTasks:
        - prepare
        inputs:
          artifacts:
            data:
              taskOutputArtifact:
                outputArtifactKey: data
                producerTask: prepare
          parameters:
            accelerator_count:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-evaluate_gpus'']}}'
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            cpu:
              taskOutputParameter:
                outputParameterKey: evaluate_cpu
                producerTask: preflight
            cpu_request:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-evaluate_cpu'']}}'
            gpus:
              taskOutputParameter:
                outputParameterKey: evaluate_gpus
                producerTask: preflight
            memory:
              taskOutputParameter:
                outputParameterKey: evaluate_memory
                producerTask: preflight
            memory_request:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--preflight-evaluate_memory'']}}'
            model:
              componentInputParameter: model
            pipelinechannel--image:
              componentInputParameter: image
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
            task_config:
              taskOutputParameter:
                outputParameterKey: evaluate
                producerTask: preflight
        retryPolicy:
          backoffDuration: 1s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: evaluate
      export:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-export
        dependentTasks:
        - evaluate
        inputs:
          artifacts:
            model:
              taskOutputArtifact:
                outputArtifactKey: evaluation
                producerTask: evaluate
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            overrides:
              componentInputParameter: overrides
            pipelinechannel--image:
              componentInputParameter: image
            task_config:
              runtimeValue:
                constant: '{"override_section":"export"}'
        retryPolicy:
          backoffDuration: 1s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: export
      gate:
        cachingOptions: {}
        componentRef:
          name: comp-gate
        dependentTasks:
        - report
        inputs:
          artifacts:
            export:
              taskOutputArtifact:
                outputArtifactKey: export
                producerTask: export
            report:
              taskOutputArtifact:
                outputArtifactKey: report
                producerTask: report
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            pipelinechannel--image:
              componentInputParameter: image
            pipelinechannel--publish_to:
              componentInputParameter: publish_to
            pipelinechannel--report-Output:
              taskOutputParameter:
                outputParameterKey: Output
                producerTask: report
            publish_to:
              componentInputParameter: publish_to
        retryPolicy:
          backoffDuration: 1s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: gate
        triggerPolicy:
          condition: inputs.parameter_values['pipelinechannel--report-Output'] !=
            'passed' || inputs.parameter_values['pipelinechannel--publish_to'] !=
            ''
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
              runtimeValue:
                constant: 2.0
            dataset:
              componentInputParameter: dataset
            gpus:
              componentInputParameter: gpus
            max_workers:
              runtimeValue:
                constant: 1.0
            memory:
              runtimeValue:
                constant: 8Gi
            min_accuracy:
              componentInputParameter: min_accuracy
            min_balanced_accuracy:
              componentInputParameter: min_balanced_accuracy
            min_class_accuracy:
              componentInputParameter: min_class_accuracy
            min_robust_accuracy:
              componentInputParameter: min_robust_accuracy
            min_workers:
              runtimeValue:
                constant: 1.0
            model:
              componentInputParameter: model
            overrides:
              componentInputParameter: overrides
            parallel:
              runtimeValue:
                constant: 4.0
            pipelinechannel--image:
              componentInputParameter: image
            promotion:
              componentInputParameter: promotion
            publish_to:
              componentInputParameter: publish_to
            recipe:
              runtimeValue:
                constant: ''
            recipes:
              runtimeValue:
                constant: []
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
      report:
        cachingOptions: {}
        componentRef:
          name: comp-report
        dependentTasks:
        - attack
        - baseline
        - export
        inputs:
          artifacts:
            attack:
              taskOutputArtifact:
                outputArtifactKey: attack
                producerTask: attack
            baseline:
              taskOutputArtifact:
                outputArtifactKey: baseline
                producerTask: baseline
            evaluation:
              taskOutputArtifact:
                outputArtifactKey: evaluation
                producerTask: evaluate
            export:
              taskOutputArtifact:
                outputArtifactKey: export
                producerTask: export
          parameters:
            base_image:
              runtimeValue:
                constant: '{{$.inputs.parameters[''pipelinechannel--image'']}}'
            gate_task:
              runtimeValue:
                constant: gate
            min_accuracy:
              componentInputParameter: min_accuracy
            min_balanced_accuracy:
              componentInputParameter: min_balanced_accuracy
            min_class_accuracy:
              componentInputParameter: min_class_accuracy
            min_robust_accuracy:
              componentInputParameter: min_robust_accuracy
            overrides:
              componentInputParameter: overrides
            pipelinechannel--image:
              componentInputParameter: image
            promotion:
              componentInputParameter: promotion
            publish_to:
              componentInputParameter: publish_to
            task_config:
              runtimeValue:
                constant: '{"override_section":"report"}'
        retryPolicy:
          backoffDuration: 1s
          backoffFactor: 2.0
          backoffMaxDuration: 2592000s
          maxRetryCount: 3
        taskInfo:
          name: report
  inputDefinitions:
    parameters:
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
      min_accuracy:
        defaultValue: 0.0
        description: Fail the run, after the report, if the test accuracy is below
          this fraction.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      min_balanced_accuracy:
        defaultValue: 0.0
        description: Fail the run, after the report, if the mean per-class accuracy
          is below this fraction.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      min_class_accuracy:
        defaultValue: 0.0
        description: Fail the run, after the report, if the accuracy of any class
          is below this fraction.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      min_robust_accuracy:
        defaultValue: 0.0
        description: Fail the run, after the report, if the accuracy under attack
          is below this fraction.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      model:
        description: The URI of a run, an export or a weights file; or package.module:function
          in the container image.
        parameterType: STRING
      overrides:
        defaultValue: ''
        description: 'Other settings, as space-separated key=value pairs: epochs=20
          attack.limit=1000 launch.queue=research'
        isOptional: true
        parameterType: STRING
      promotion:
        defaultValue: not-worse
        description: 'The condition for replacing the model in publish_to: not-worse,
          better, or force (without a comparison).'
        isOptional: true
        parameterType: STRING
      publish_to:
        defaultValue: ''
        description: 'The model repository that receives the export and the report
          if the gate passes. Empty: do not publish.'
        isOptional: true
        parameterType: STRING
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
              taskOutputParameter:
                outputParameterKey: node_selector
                producerTask: preflight
          tolerations:
          - tolerationJson:
              taskOutputParameter:
                outputParameterKey: tolerations
                producerTask: preflight
        exec-baseline:
          nodeSelector:
            nodeSelectorJson:
              taskOutputParameter:
                outputParameterKey: node_selector
                producerTask: preflight
          tolerations:
          - tolerationJson:
              taskOutputParameter:
                outputParameterKey: tolerations
                producerTask: preflight
        exec-evaluate:
          nodeSelector:
            nodeSelectorJson:
              taskOutputParameter:
                outputParameterKey: node_selector
                producerTask: preflight
          tolerations:
          - tolerationJson:
              taskOutputParameter:
                outputParameterKey: tolerations
                producerTask: preflight
