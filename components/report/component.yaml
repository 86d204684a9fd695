# PIPELINE DEFINITION
# Name: report
# Description: Write an HTML report of the results, with the decision that `gate` and `publish` enforce.
# Inputs:
#    attack: system.Artifact
#    baseline: system.Artifact
#    evaluation: system.Model
#    export: system.Model
#    gate_task: str [Default: '']
#    min_accuracy: float [Default: 0.0]
#    min_balanced_accuracy: float [Default: 0.0]
#    min_class_accuracy: float [Default: 0.0]
#    min_robust_accuracy: float [Default: 0.0]
#    overrides: str [Default: '']
#    promotion: str [Default: 'not-worse']
#    publish_to: str [Default: '']
#    task_config: str [Default: '']
# Outputs:
#    Output: str
#    page: system.HTML
#    report: system.Artifact
components:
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
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: report
root:
  dag:
    outputs:
      artifacts:
        page:
          artifactSelectors:
          - outputArtifactKey: page
            producerSubtask: report
        report:
          artifactSelectors:
          - outputArtifactKey: report
            producerSubtask: report
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: report
    tasks:
      report:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-report
        inputs:
          artifacts:
            attack:
              componentInputArtifact: attack
            baseline:
              componentInputArtifact: baseline
            evaluation:
              componentInputArtifact: evaluation
            export:
              componentInputArtifact: export
          parameters:
            gate_task:
              componentInputParameter: gate_task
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
            promotion:
              componentInputParameter: promotion
            publish_to:
              componentInputParameter: publish_to
            task_config:
              componentInputParameter: task_config
        taskInfo:
          name: report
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
        description: 'For the built-in pipelines: the task to skip if the model passes
          and `publish_to` is empty.'
        isOptional: true
        parameterType: STRING
      min_accuracy:
        defaultValue: 0.0
        description: Minimum test accuracy to pass the gate, as a fraction.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      min_balanced_accuracy:
        defaultValue: 0.0
        description: Minimum mean per-class test accuracy to pass the gate, as a fraction.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      min_class_accuracy:
        defaultValue: 0.0
        description: Minimum test accuracy of every class to pass the gate, as a fraction.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      min_robust_accuracy:
        defaultValue: 0.0
        description: Minimum robust accuracy at the largest epsilon to pass the gate,
          as a fraction.
        isOptional: true
        parameterType: NUMBER_DOUBLE
      overrides:
        defaultValue: ''
        description: Any of the step's settings, as space-separated `key=value` pairs.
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
