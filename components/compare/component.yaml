# PIPELINE DEFINITION
# Name: compare
# Description: Compare the accuracy, robustness and cost of several models, and compute their attack transfer matrix.
# Inputs:
#    attacks: system.Artifact
#    cpu: str [Default: '']
#    data: system.Dataset
#    evaluations: system.Model
#    gpus: str [Default: '0']
#    memory: str [Default: '']
#    overrides: str [Default: '']
#    task_config: str [Default: '']
# Outputs:
#    page: system.HTML
#    report: system.Artifact
components:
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
deploymentSpec:
  executors:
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
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: compare
root:
  dag:
    outputs:
      artifacts:
        page:
          artifactSelectors:
          - outputArtifactKey: page
            producerSubtask: compare
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: compare
    tasks:
      compare:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-compare
        inputs:
          artifacts:
            attacks:
              componentInputArtifact: attacks
            data:
              componentInputArtifact: data
            evaluations:
              componentInputArtifact: evaluations
          parameters:
            cpu:
              componentInputParameter: cpu
            gpus:
              componentInputParameter: gpus
            memory:
              componentInputParameter: memory
            overrides:
              componentInputParameter: overrides
            task_config:
              componentInputParameter: task_config
        taskInfo:
          name: compare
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
        description: Number of GPUs of this task's pod. If it is not 0, the task fails
          instead of falling back to the CPU.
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
        description: Any of the step's settings, as space-separated `key=value` pairs.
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
