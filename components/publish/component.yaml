# PIPELINE DEFINITION
# Name: publish
# Description: Add the export and the report of a model to a model repository as its current version, if it is promoted.
# Inputs:
#    export: system.Model
#    report: system.Artifact
#    store: str [Default: '']
#    to: str [Default: '']
components:
  comp-publish:
    executorLabel: exec-publish
    inputDefinitions:
      artifacts:
        export:
          artifactType:
            schemaTitle: system.Model
            schemaVersion: 0.0.1
          description: Output of export.
        report:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
          description: Output of report.
      parameters:
        store:
          defaultValue: ''
          description: 'Object store settings, if they differ from KFP''s: `store_endpoint=...
            store_secret=...`.'
          isOptional: true
          parameterType: STRING
        to:
          defaultValue: ''
          description: 'The model repository. Empty: do nothing. Disable caching for
            this task.'
          isOptional: true
          parameterType: STRING
deploymentSpec:
  executors:
    exec-publish:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - publish
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef publish(export: Input[Model], report: Input[Artifact], to: str\
          \ = \"\", store: str = \"\") -> None:\n    from trainyard.kubeflow import\
          \ tasks\n\n    if to:\n        tasks.run_task(\"publish\", locals())\n\n"
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: publish
root:
  dag:
    tasks:
      publish:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-publish
        inputs:
          artifacts:
            export:
              componentInputArtifact: export
            report:
              componentInputArtifact: report
          parameters:
            store:
              componentInputParameter: store
            to:
              componentInputParameter: to
        taskInfo:
          name: publish
  inputDefinitions:
    artifacts:
      export:
        artifactType:
          schemaTitle: system.Model
          schemaVersion: 0.0.1
        description: Output of export.
      report:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
        description: Output of report.
    parameters:
      store:
        defaultValue: ''
        description: 'Object store settings, if they differ from KFP''s: `store_endpoint=...
          store_secret=...`.'
        isOptional: true
        parameterType: STRING
      to:
        defaultValue: ''
        description: 'The model repository. Empty: do nothing. Disable caching for
          this task.'
        isOptional: true
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
