# PIPELINE DEFINITION
# Name: attack
# Description: Measure a model's accuracy under adversarial attack.
# Inputs:
#    cpu: str [Default: '']
#    data: system.Dataset
#    epsilon: str [Default: '']
#    gpus: str [Default: '0']
#    limit: int [Default: 0.0]
#    memory: str [Default: '']
#    method: str [Default: 'auto']
#    model: system.Model
#    network: str [Default: '']
#    norm: str [Default: 'linf']
#    overrides: str [Default: '']
#    store: str [Default: '']
#    task_config: str [Default: '']
# Outputs:
#    attack: system.Artifact
#    metrics: system.Metrics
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
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: attack
root:
  dag:
    outputs:
      artifacts:
        attack:
          artifactSelectors:
          - outputArtifactKey: attack
            producerSubtask: attack
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: attack
    tasks:
      attack:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-attack
        inputs:
          artifacts:
            data:
              componentInputArtifact: data
            model:
              componentInputArtifact: model
          parameters:
            cpu:
              componentInputParameter: cpu
            epsilon:
              componentInputParameter: epsilon
            gpus:
              componentInputParameter: gpus
            limit:
              componentInputParameter: limit
            memory:
              componentInputParameter: memory
            method:
              componentInputParameter: method
            network:
              componentInputParameter: network
            norm:
              componentInputParameter: norm
            overrides:
              componentInputParameter: overrides
            store:
              componentInputParameter: store
            task_config:
              componentInputParameter: task_config
        taskInfo:
          name: attack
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
        description: Number of GPUs of this task's pod. If it is not 0, the task fails
          instead of falling back to the CPU.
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
        description: 'The attack: `auto`, `fgsm`, `pgd`, `apgd`, `apgd-targeted` or
          `square`.'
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
      attack:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
