# PIPELINE DEFINITION
# Name: export
# Description: Export a model as safetensors, ONNX and a torch.export program, and verify each file.
# Inputs:
#    model: system.Model
#    network: str [Default: '']
#    overrides: str [Default: '']
#    task_config: str [Default: '']
#    tensors: str [Default: '']
# Outputs:
#    export: system.Model
components:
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
deploymentSpec:
  executors:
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
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: export
root:
  dag:
    outputs:
      artifacts:
        export:
          artifactSelectors:
          - outputArtifactKey: export
            producerSubtask: export
    tasks:
      export:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-export
        inputs:
          artifacts:
            model:
              componentInputArtifact: model
          parameters:
            network:
              componentInputParameter: network
            overrides:
              componentInputParameter: overrides
            task_config:
              componentInputParameter: task_config
            tensors:
              componentInputParameter: tensors
        taskInfo:
          name: export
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
        description: Any of the step's settings, as space-separated `key=value` pairs.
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
