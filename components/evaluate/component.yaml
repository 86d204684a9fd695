# PIPELINE DEFINITION
# Name: evaluate
# Description: Evaluate a run's checkpoints, and select the best one on the validation split.
# Inputs:
#    checkpoints: str [Default: 'all']
#    cpu: str [Default: '']
#    data: system.Dataset
#    fingerprint: str [Default: '']
#    gpus: str [Default: '0']
#    limit: int [Default: 0.0]
#    memory: str [Default: '']
#    model: str [Default: '']
#    network: str [Default: '']
#    overrides: str [Default: '']
#    run: system.Model
#    store: str [Default: '']
#    task_config: str [Default: '']
# Outputs:
#    confusion: system.ClassificationMetrics
#    evaluation: system.Model
#    metrics: system.Metrics
components:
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
deploymentSpec:
  executors:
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
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: evaluate
root:
  dag:
    outputs:
      artifacts:
        confusion:
          artifactSelectors:
          - outputArtifactKey: confusion
            producerSubtask: evaluate
        evaluation:
          artifactSelectors:
          - outputArtifactKey: evaluation
            producerSubtask: evaluate
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: evaluate
    tasks:
      evaluate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-evaluate
        inputs:
          artifacts:
            data:
              componentInputArtifact: data
            run:
              componentInputArtifact: run
          parameters:
            checkpoints:
              componentInputParameter: checkpoints
            cpu:
              componentInputParameter: cpu
            fingerprint:
              componentInputParameter: fingerprint
            gpus:
              componentInputParameter: gpus
            limit:
              componentInputParameter: limit
            memory:
              componentInputParameter: memory
            model:
              componentInputParameter: model
            network:
              componentInputParameter: network
            overrides:
              componentInputParameter: overrides
            store:
              componentInputParameter: store
            task_config:
              componentInputParameter: task_config
        taskInfo:
          name: evaluate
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
        description: 'Checkpoints to evaluate, comma-separated: `all`, `latest`, a
          step, part of one file name, or a glob pattern.'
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
        description: Number of GPUs of this task's pod. If it is not 0, the task fails
          instead of falling back to the CPU.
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
        description: Any of the step's settings, as space-separated `key=value` pairs.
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
