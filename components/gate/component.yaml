# PIPELINE DEFINITION
# Name: gate
# Description: Fail if the decision on the model in a report is `rejected`.
# Inputs:
#    export: system.Model
#    publish_to: str [Default: '']
#    report: system.Artifact
components:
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
deploymentSpec:
  executors:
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
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: gate
root:
  dag:
    tasks:
      gate:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-gate
        inputs:
          artifacts:
            export:
              componentInputArtifact: export
            report:
              componentInputArtifact: report
          parameters:
            publish_to:
              componentInputParameter: publish_to
        taskInfo:
          name: gate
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
