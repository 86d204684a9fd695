# PIPELINE DEFINITION
# Name: preflight
# Description: Validate a pipeline's parameters, and derive each step's settings.
# Inputs:
#    cpu: float
#    dataset: str
#    gpus: int
#    max_workers: int
#    memory: str
#    min_accuracy: float
#    min_balanced_accuracy: float
#    min_class_accuracy: float
#    min_robust_accuracy: float
#    min_workers: int
#    model: str
#    overrides: str
#    parallel: int
#    promotion: str
#    publish_to: str
#    recipe: str
#    recipes: list
#    resume_from: str
#    search: str
#    source: str
#    store_secret: str
#    threat: str
#    trials: int
# Outputs:
#    attack: str
#    attack_cpu: str
#    attack_gpus: str
#    attack_memory: str
#    baseline: str
#    baseline_cpu: str
#    baseline_gpus: str
#    baseline_memory: str
#    compare: str
#    evaluate: str
#    evaluate_cpu: str
#    evaluate_gpus: str
#    evaluate_memory: str
#    node_selector: dict
#    prepare: str
#    prepare_cpu: str
#    prepare_memory: str
#    summary: system.Markdown
#    tolerations: list
#    train: str
components:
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
deploymentSpec:
  executors:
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
        image: registry.invalid/trainyard:set-your-image
pipelineInfo:
  name: preflight
root:
  dag:
    outputs:
      artifacts:
        summary:
          artifactSelectors:
          - outputArtifactKey: summary
            producerSubtask: preflight
      parameters:
        attack:
          valueFromParameter:
            outputParameterKey: attack
            producerSubtask: preflight
        attack_cpu:
          valueFromParameter:
            outputParameterKey: attack_cpu
            producerSubtask: preflight
        attack_gpus:
          valueFromParameter:
            outputParameterKey: attack_gpus
            producerSubtask: preflight
        attack_memory:
          valueFromParameter:
            outputParameterKey: attack_memory
            producerSubtask: preflight
        baseline:
          valueFromParameter:
            outputParameterKey: baseline
            producerSubtask: preflight
        baseline_cpu:
          valueFromParameter:
            outputParameterKey: baseline_cpu
            producerSubtask: preflight
        baseline_gpus:
          valueFromParameter:
            outputParameterKey: baseline_gpus
            producerSubtask: preflight
        baseline_memory:
          valueFromParameter:
            outputParameterKey: baseline_memory
            producerSubtask: preflight
        compare:
          valueFromParameter:
            outputParameterKey: compare
            producerSubtask: preflight
        evaluate:
          valueFromParameter:
            outputParameterKey: evaluate
            producerSubtask: preflight
        evaluate_cpu:
          valueFromParameter:
            outputParameterKey: evaluate_cpu
            producerSubtask: preflight
        evaluate_gpus:
          valueFromParameter:
            outputParameterKey: evaluate_gpus
            producerSubtask: preflight
        evaluate_memory:
          valueFromParameter:
            outputParameterKey: evaluate_memory
            producerSubtask: preflight
        node_selector:
          valueFromParameter:
            outputParameterKey: node_selector
            producerSubtask: preflight
        prepare:
          valueFromParameter:
            outputParameterKey: prepare
            producerSubtask: preflight
        prepare_cpu:
          valueFromParameter:
            outputParameterKey: prepare_cpu
            producerSubtask: preflight
        prepare_memory:
          valueFromParameter:
            outputParameterKey: prepare_memory
            producerSubtask: preflight
        tolerations:
          valueFromParameter:
            outputParameterKey: tolerations
            producerSubtask: preflight
        train:
          valueFromParameter:
            outputParameterKey: train
            producerSubtask: preflight
    tasks:
      preflight:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-preflight
        inputs:
          parameters:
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
              componentInputParameter: min_accuracy
            min_balanced_accuracy:
              componentInputParameter: min_balanced_accuracy
            min_class_accuracy:
              componentInputParameter: min_class_accuracy
            min_robust_accuracy:
              componentInputParameter: min_robust_accuracy
            min_workers:
              componentInputParameter: min_workers
            model:
              componentInputParameter: model
            overrides:
              componentInputParameter: overrides
            parallel:
              componentInputParameter: parallel
            promotion:
              componentInputParameter: promotion
            publish_to:
              componentInputParameter: publish_to
            recipe:
              componentInputParameter: recipe
            recipes:
              componentInputParameter: recipes
            resume_from:
              componentInputParameter: resume_from
            search:
              componentInputParameter: search
            source:
              componentInputParameter: source
            store_secret:
              componentInputParameter: store_secret
            threat:
              componentInputParameter: threat
            trials:
              componentInputParameter: trials
        taskInfo:
          name: preflight
  inputDefinitions:
    parameters:
      cpu:
        description: CPU cores per worker.
        parameterType: NUMBER_DOUBLE
      dataset:
        description: cifar10, cifar100, smallnorb, sample (small and synthetic), or
          a custom dataset as folder or tfrecord.
        parameterType: STRING
      gpus:
        description: GPUs per worker. If positive, the evaluate and attack tasks also
          request one GPU each.
        parameterType: NUMBER_INTEGER
      max_workers:
        description: Maximum number of workers. Training scales up to this count as
          the cluster has capacity.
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
        description: 'The attack''s norm and epsilon: linf:8/255, l2:0.5, or for a
          curve linf:2/255,4/255,8/255. none: no attack.'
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
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
