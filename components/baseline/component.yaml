# PIPELINE DEFINITION
# Name: baseline
# Description: Evaluate and attack the published model on new data, as the baseline that report compares a new model with.
# Inputs:
#    cpu: str [Default: '']
#    data: system.Dataset
#    data_location: str [Default: '']
#    epsilon: str [Default: '']
#    gpus: str [Default: '0']
#    limit: int [Default: 0.0]
#    memory: str [Default: '']
#    norm: str [Default: 'linf']
#    overrides: str [Default: '']
#    production: str
#    store: str [Default: '']
#    task_config: str [Default: '']
# Outputs:
#    baseline: system.Artifact
components:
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
deploymentSpec:
  executors:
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
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: baseline
root:
  dag:
    outputs:
      artifacts:
        baseline:
          artifactSelectors:
          - outputArtifactKey: baseline
            producerSubtask: baseline
    tasks:
      baseline:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-baseline
        inputs:
          artifacts:
            data:
              componentInputArtifact: data
          parameters:
            cpu:
              componentInputParameter: cpu
            data_location:
              componentInputParameter: data_location
            epsilon:
              componentInputParameter: epsilon
            gpus:
              componentInputParameter: gpus
            limit:
              componentInputParameter: limit
            memory:
              componentInputParameter: memory
            norm:
              componentInputParameter: norm
            overrides:
              componentInputParameter: overrides
            production:
              componentInputParameter: production
            store:
              componentInputParameter: store
            task_config:
              componentInputParameter: task_config
        taskInfo:
          name: baseline
  inputDefinitions:
    artifacts:
      data:
        artifactType:
          schemaTitle: system.Dataset
          schemaVersion: 0.0.1
        description: Output of prepare. KFP copies the entire dataset into this pod,
          which `data_location` avoids.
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
