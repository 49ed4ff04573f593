# What each project's own files can hold, by which a fork's file is told from them. The names are from each project's
# table of defaults, its argument classes or its configs.
#
# models: the keys that name a model, with the project's own values. A file must have one of these keys.
# extends: the project whose models and keys it has too.
# keys: those at the top level, and those of its sections. The optimizer's sections aren't listed, since their readers
#       refuse any key that they don't know. Elsewhere only a key that speaks of the optimizer is checked: "*" has the
#       project's own.

swin:
  name: Swin
  models:
    MODEL.TYPE: swin swin_mlp swin_moe swinv2
  keys:
    top: AMP_ENABLE AMP_OPT_LEVEL AUG BASE DATA ENABLE_AMP EVAL_MODE FUSED_LAYERNORM FUSED_WINDOW_PROCESS LOCAL_RANK
      MODEL OUTPUT PRETRAINED PRINT_FREQ SAVE_FREQ SEED TAG TEST THROUGHPUT_MODE TRAIN
    AUG: AUTO_AUGMENT COLOR_JITTER CUTMIX CUTMIX_MINMAX MIXUP MIXUP_MODE MIXUP_PROB MIXUP_SWITCH_PROB RECOUNT REMODE
      REPROB
    DATA: BATCH_SIZE CACHE_MODE DATASET DATA_PATH IMG_SIZE INTERPOLATION MASK_PATCH_SIZE MASK_RATIO NUM_WORKERS
      PIN_MEMORY ZIP_MODE
    MODEL: DROP_PATH_RATE DROP_RATE LABEL_SMOOTHING NAME NUM_CLASSES PRETRAINED RESUME SIMMIM SWIN SWINV2 SWIN_MLP
      SWIN_MOE TYPE
    TEST: CROP SEQUENTIAL SHUFFLE

detectron2:
  name: detectron2
  models:
    MODEL.META_ARCHITECTURE: GeneralizedRCNN PanopticFPN ProposalNetwork RetinaNet SemanticSegmentor
    MODEL.BACKBONE.NAME: build_resnet_backbone build_resnet_fpn_backbone build_retinanet_resnet_fpn_backbone
  keys:
    top: CUDNN_BENCHMARK DATALOADER DATASETS FLOAT32_PRECISION GLOBAL INPUT MODEL OUTPUT_DIR SEED SOLVER TEST VERSION
      VIS_PERIOD
    DATALOADER: ASPECT_RATIO_GROUPING FILTER_EMPTY_ANNOTATIONS NUM_WORKERS REPEAT_SQRT REPEAT_THRESHOLD SAMPLER_TRAIN
    DATASETS: PRECOMPUTED_PROPOSAL_TOPK_TEST PRECOMPUTED_PROPOSAL_TOPK_TRAIN PROPOSAL_FILES_TEST PROPOSAL_FILES_TRAIN
      TEST TRAIN
    GLOBAL: HACK
    "*": FREEZE_AT SMOOTH_L1_BETA SMOOTH_L1_LOSS_BETA
    INPUT: CROP FORMAT MASK_FORMAT MAX_SIZE_TEST MAX_SIZE_TRAIN MIN_SIZE_TEST MIN_SIZE_TRAIN MIN_SIZE_TRAIN_SAMPLING
      RANDOM_FLIP
    MODEL: ANCHOR_GENERATOR BACKBONE DEVICE FPN KEYPOINT_ON LOAD_PROPOSALS MASK_ON META_ARCHITECTURE PANOPTIC_FPN
      PIXEL_MEAN PIXEL_STD PROPOSAL_GENERATOR RESNETS RETINANET ROI_BOX_CASCADE_HEAD ROI_BOX_HEAD ROI_HEADS
      ROI_KEYPOINT_HEAD ROI_MASK_HEAD RPN SEM_SEG_HEAD WEIGHTS
    TEST: AUG DETECTIONS_PER_IMAGE EVAL_PERIOD EXPECTED_RESULTS KEYPOINT_OKS_SIGMAS PRECISE_BN

grit:
  name: GRiT
  extends: detectron2
  models:
    MODEL.META_ARCHITECTURE: GRiT
    MODEL.BACKBONE.NAME: build_vit_fpn_backbone build_vit_fpn_backbone_huge build_vit_fpn_backbone_large
  keys:
    top: DATALOADER FIND_UNUSED_PARAM INPUT MODEL TEXT_DECODER USE_ACT_CHECKPOINT
    "*": HM_FOCAL_BETA
    DATALOADER: DATASET_BS DATASET_INPUT_SCALE DATASET_INPUT_SIZE DATASET_MAX_SIZES DATASET_MIN_SIZES DATASET_RATIO
    INPUT: CUSTOM_AUG SCALE_RANGE TEST_INPUT_TYPE TEST_SIZE TRAIN_SIZE
    MODEL: BEAM_SIZE CENTERNET TEST_TASK TRAIN_TASK VIT_LAYERS
    TEXT_DECODER: ATTENTION_HEADS FEEDFORWARD_SIZE HIDDEN_SIZE NUM_LAYERS VOCAB_SIZE

detic:
  name: Detic
  extends: detectron2
  models:
    MODEL.META_ARCHITECTURE: CustomRCNN DeformableDetr
    MODEL.BACKBONE.NAME: build_p67_timm_fpn_backbone build_swintransformer_fpn_backbone
  keys:
    top: DATALOADER EVAL_AP_FIX EVAL_CAT_SPEC_AR EVAL_PRED_AR EVAL_PROPOSAL_AR FIND_UNUSED_PARAM FP16 GEN_PSEDO_LABELS
      INPUT IS_DEBUG MODEL QUICK_DEBUG SAVE_DEBUG_PATH WITH_IMAGE_LABELS
    "*": HM_FOCAL_BETA
    DATALOADER: DATASET_ANN DATASET_BS DATASET_INPUT_SCALE DATASET_INPUT_SIZE DATASET_MAX_SIZES DATASET_MIN_SIZES
      DATASET_RATIO MULTI_DATASET_GROUPING TARFILE_PATH TAR_INDEX_DIR USE_DIFF_BS_SIZE USE_RFS USE_TAR_DATASET
    INPUT: CUSTOM_AUG SCALE_RANGE TEST_INPUT_TYPE TEST_SIZE TRAIN_SIZE
    MODEL: CAP_BATCH_RATIO CENTERNET DATASET_LOSS_WEIGHT DETR DYNAMIC_CLASSIFIER NUM_SAMPLE_CATS RESET_CLS_TESTS SWIN
      SYNC_CAPTION_BATCH TEST_CLASSIFIERS TEST_NUM_CLASSES TIMM WITH_CAPTION

slowfast:
  name: SlowFast
  models:
    MODEL.MODEL_NAME: ContrastiveModel MViT MaskMViT PTVCSN PTVMViT PTVR2plus1D PTVResNet PTVSlowFast PTVX3D ResNet
      ResNet_nopool SlowFast X3D
    MODEL.ARCH: 2d c2d csn i3d maskmvit mvit r2plus1d slow slow_c2d slowfast x3d
  keys:
    top: AUG AVA BENCHMARK BN CONTRASTIVE DATA DATA_LOADER DEMO DETECTION DIST_BACKEND LOG_MODEL_INFO LOG_PERIOD MASK
      MIXUP MODEL MULTIGRID MVIT NONLOCAL NUM_GPUS NUM_SHARDS OUTPUT_DIR PREFETCH RESNET RNG_SEED SHARD_ID SLOWFAST SOLVER TASK
      TENSORBOARD TEST TRAIN VIS_MASK X3D
    "*": CLIP_VIS_SIZE
    AUG: AA_TYPE COLOR_JITTER ENABLE GEN_MASK_LOADER INTERPOLATION MASK_FRAMES MASK_RATIO MASK_TUBE MASK_WINDOW_SIZE
      MAX_MASK_PATCHES_PER_BLOCK NUM_SAMPLE RE_COUNT RE_MODE RE_PROB RE_SPLIT
    AVA: ANNOTATION_DIR BGR DETECTION_SCORE_THRESH EXCLUSION_FILE FRAME_DIR FRAME_LIST_DIR FULL_TEST_ON_VAL
      GROUNDTRUTH_FILE IMG_PROC_BACKEND LABEL_MAP_FILE TEST_FORCE_FLIP TEST_LISTS TEST_PREDICT_BOX_LISTS
      TRAIN_GT_BOX_LISTS TRAIN_LISTS TRAIN_PCA_JITTER_ONLY TRAIN_PREDICT_BOX_LISTS TRAIN_USE_COLOR_AUGMENTATION
    BN: GLOBAL_SYNC NORM_TYPE NUM_BATCHES_PRECISE NUM_SPLITS NUM_SYNC_DEVICES USE_PRECISE_STATS WEIGHT_DECAY
    CONTRASTIVE: BN_MLP BN_SYNC_MLP DELTA_CLIPS_MAX DELTA_CLIPS_MIN DIM INTERP_MEMORY KNN_ON LENGTH LOCAL_SHUFFLE_BN
      MEM_TYPE MLP_DIM MOCO_MULTI_VIEW_QUEUE MOMENTUM MOMENTUM_ANNEALING NUM_CLASSES_DOWNSTREAM NUM_MLP_LAYERS
      PREDICTOR_DEPTHS QUEUE_LEN SEQUENTIAL SIMCLR_DIST_ON SWAV_QEUE_LEN T TYPE
    DATA: COLOR_RND_GRAYSCALE DECODING_BACKEND DECODING_SHORT_SIZE DUMMY_LOAD ENSEMBLE_METHOD IN22K_TRAINVAL
      IN22k_VAL_IN1K INPUT_CHANNEL_NUM INV_UNIFORM_SAMPLE IN_VAL_CROP_RATIO LOADER_CHUNK_OVERALL_SIZE LOADER_CHUNK_SIZE
      MEAN MULTI_LABEL NUM_FRAMES PATH_LABEL_SEPARATOR PATH_PREFIX PATH_TO_DATA_DIR PATH_TO_PRELOAD_IMDB RANDOM_FLIP
      REVERSE_INPUT_CHANNEL SAMPLING_RATE SKIP_ROWS SSL_BLUR_SIGMA_MAX SSL_BLUR_SIGMA_MIN SSL_COLOR_BRI_CON_SAT
      SSL_COLOR_HUE SSL_COLOR_JITTER SSL_MOCOV2_AUG STD TARGET_FPS TEST_CROP_SIZE TIME_DIFF_PROB TRAIN_CROP_NUM_SPATIAL
      TRAIN_CROP_NUM_TEMPORAL TRAIN_CROP_SIZE TRAIN_JITTER_ASPECT_RELATIVE TRAIN_JITTER_FPS TRAIN_JITTER_MOTION_SHIFT
      TRAIN_JITTER_SCALES TRAIN_JITTER_SCALES_RELATIVE TRAIN_PCA_EIGVAL TRAIN_PCA_EIGVEC USE_OFFSET_SAMPLING
    DATA_LOADER: ENABLE_MULTI_THREAD_DECODE NUM_WORKERS PIN_MEMORY
    DETECTION: ALIGNED ENABLE ROI_XFORM_RESOLUTION SPATIAL_SCALE_FACTOR
    MASK: DECODER_DEPTH DECODER_EMBED_DIM DECODER_SEP_POS_EMBED DEC_KV_KERNEL DEC_KV_STRIDE ENABLE HEAD_TYPE MAE_ON
      MAE_RND_MASK NORM_PRED_PIXEL PER_FRAME_MASKING PRED_HOG PRETRAIN_DEPTH SCALE_INIT_BY_DEPTH TIME_STRIDE_LOSS
    MIXUP: ALPHA CUTMIX_ALPHA ENABLE LABEL_SMOOTH_VALUE PROB SWITCH_PROB
    MODEL: ACT_CHECKPOINT ARCH DETACH_FINAL_FC DROPCONNECT_RATE DROPOUT_RATE FC_INIT_STD FP16_ALLREDUCE FROZEN_BN
      HEAD_ACT LOSS_FUNC MODEL_NAME MULTI_PATHWAY_ARCH NUM_CLASSES SINGLE_PATHWAY_ARCH
    MULTIGRID: BN_BASE_SIZE DEFAULT_B DEFAULT_S DEFAULT_T EPOCH_FACTOR EVAL_FREQ LONG_CYCLE LONG_CYCLE_FACTORS
      LONG_CYCLE_SAMPLING_RATE SHORT_CYCLE SHORT_CYCLE_FACTORS
    MVIT: CLS_EMBED_ON DEPTH DIM_MUL DIM_MUL_IN_ATT DROPOUT_RATE DROPPATH_RATE EMBED_DIM HEAD_INIT_SCALE HEAD_MUL
      LAYER_SCALE_INIT_VALUE MLP_RATIO MODE NORM NORM_STEM NUM_HEADS PATCH_2D PATCH_KERNEL PATCH_PADDING PATCH_STRIDE
      POOL_FIRST POOL_KVQ_KERNEL POOL_KV_STRIDE POOL_KV_STRIDE_ADAPTIVE POOL_Q_STRIDE QKV_BIAS REL_POS_SPATIAL
      REL_POS_TEMPORAL REL_POS_ZERO_INIT RESIDUAL_POOLING REV SEPARATE_QKV SEP_POS_EMBED USE_ABS_POS
      USE_FIXED_SINCOS_POS USE_MEAN_POOLING ZERO_DECAY_POS_CLS
    NONLOCAL: GROUP INSTANTIATION LOCATION POOL
    RESNET: DEPTH INPLACE_RELU NUM_BLOCK_TEMP_KERNEL NUM_GROUPS SPATIAL_DILATIONS SPATIAL_STRIDES STRIDE_1X1 TRANS_FUNC
      WIDTH_PER_GROUP ZERO_INIT_FINAL_BN ZERO_INIT_FINAL_CONV
    SLOWFAST: ALPHA BETA_INV FUSION_CONV_CHANNEL_RATIO FUSION_KERNEL_SZ
    TEST: BATCH_SIZE CHECKPOINT_FILE_PATH CHECKPOINT_TYPE DATASET ENABLE NUM_ENSEMBLE_VIEWS NUM_SPATIAL_CROPS
      NUM_TEMPORAL_CLIPS SAVE_RESULTS_PATH
    TRAIN: AUTO_RESUME BATCH_SIZE CHECKPOINT_CLEAR_NAME_PATTERN CHECKPOINT_EPOCH_RESET CHECKPOINT_FILE_PATH
      CHECKPOINT_INFLATE CHECKPOINT_IN_INIT CHECKPOINT_PERIOD CHECKPOINT_TYPE DATASET ENABLE EVAL_PERIOD
      KILL_LOSS_EXPLOSION_FACTOR MIXED_PRECISION
    VIS_MASK: ENABLE
    X3D: BN_LIN5 BOTTLENECK_FACTOR CHANNELWISE_3x3x3 DEPTH_FACTOR DIM_C1 DIM_C5 SCALE_RES2 WIDTH_FACTOR

uniformerv2:
  name: UniFormerV2
  extends: slowfast
  models:
    MODEL.MODEL_NAME: Uniformerv2
    MODEL.ARCH: uniformerv2
  keys:
    top: DATA MODEL TEST TRAIN UNIFORMER UNIFORMERV2 VIP
    DATA: EXTRA_PATH_TO_DATA_DIR IMAGE_TEMPLATE LABEL_PATH_TEMPLATE MC PATH_PREFIX_LIST PATH_TO_DATA_DIR_LIST
    MODEL: CHECKPOINT_NUM EMA_DECAY EMA_EPOCH NUM_CLASSES_LIST USE_CHECKPOINT
    TEST: ADD_SOFTMAX INTERVAL TEST_BEST
    TRAIN: SAVE_LATEST
    UNIFORMER: ADD_MLP ATTENTION_DROPOUT_RATE DEPTH DPE DROPOUT_RATE DROP_DEPTH_RATE EMBED_DIM HEAD_DIM INIT_VALUE KS
      MBCONV MLP_RATIO NUM_HEADS PRETRAIN_NAME PRUNE_RATIO QKV_BIAS QKV_SCALE RATIO REPRESENTATION_SIZE SPLIT STAGE_TYPE
      STD TAU TRADE_OFF
    UNIFORMERV2: BACKBONE BACKBONE_DROP_PATH_RATE CLS_DROPOUT DELETE_SPECIAL_HEAD DOUBLE_LMHRA DROP_PATH_RATE
      DW_REDUCTION FROZEN MLP_DROPOUT MLP_FACTOR NO_LMHRA N_DIM N_HEAD N_LAYERS PRETRAIN RETURN_LIST TEMPORAL_DOWNSAMPLE
    VIP: ATTENTION_DROPOUT_RATE DROP_DEPTH_RATE EMBED_DIMS LAYERS MLP_RATIOS PATCH_SIZE PRETRAIN_NAME QKV_BIAS QKV_SCALE
      SEGMENT_DIM ST_TYPE TRANSITIONS T_STRIDE

dfdc:
  name: DFDC
  models:
    network: DeepFakeClassifier densenet_seamese_unet_shared densenet_unet dpn dpn_seamese_unet_shared dpn_unet
      efficient_seamese_unet_shared resnext_seamese_unet_shared scse_unet scseresnext_seamese_unet_shared
  keys:
    top: batches_per_epoch damage_loss data_multiplier encoder fp16 input losses mask_loss network normalize num_classes
      optimizer size

paddlevideo:
  name: PaddleVideo
  models:
    MODEL.framework: ASRF ActBert BMNLocalizer CFBI DepthEstimator FastRCNN MSTCN MoViNetRecognizerFrame Recognizer1D
      Recognizer2D Recognizer3D RecognizerDistillation RecognizerGCN RecognizerTransformer TransNetV2Partitioner
      YOWOLocalizer
    MODEL.backbone.name: ADDS_DepthNet AGCN AGCN2s ASRF BMN BertForMultiModalPreTraining CFBI CTRGCN MSTCN MoViNet
      PPTSM_MobileNetV2 PPTSM_MobileNetV3 PPTSM_v2 ResNet ResNet3dSlowOnly ResNetSlowFast ResNetTSM ResNetTweaksTSM
      ResNetTweaksTSN STGCN SwinTransformer3D TokenShiftVisionTransformer TransNetV2 VisionTransformer
      VisionTransformer_tweaks YOWO
    MODEL.head.name: AGCN2sHead ASRFHead AVARoIHead AddsHead AttentionLstmHead CTRGCNHead CollaborativeEnsemblerMS
      I3DHead MSTCNHead MoViNetHead STGCNHead SlowFastHead TSMHead TSNHead TimeSformerHead TokenShiftHead TransNetV2Head
      ppTSMHead ppTSNHead ppTimeSformerHead
  keys:
    top: DALI_LOADER DATASET GRADIENT_ACCUMULATION INFERENCE METRIC MIX MODEL MULTIGRID OPTIMIZER PIPELINE PRECISEBN
      epochs inference_model_dir log_interval log_level model_name quant_output_dir resume_from save_interval use_xpu
      val_interval
    "*": beta clip_len epsilon freeze_params_list

timm:
  name: timm
  keys:
    top: aa amp amp_dtype amp_impl aot_autograd apex_amp aug_repeats aug_splits batch_size bce_loss bce_pos_weight
      bce_sum bce_target_thresh bn_eps bn_momentum bn_tf channels_last checkpoint_hist class_map clip_grad clip_mode
      color_jitter color_jitter_prob config cooldown_epochs crop_pct cutmix cutmix_minmax data data_dir dataset
      dataset_download dataset_trust_remote_code decay_epochs decay_milestones decay_rate device device_modules dist_bn
      distill_loss_weight drop drop_block drop_connect drop_path epoch_repeats epochs eval_metric experiment fast_norm
      fuser gaussian_blur_prob gp grad_accum_steps grad_checkpointing grayscale_prob head_init_bias head_init_scale
      hflip img_size in_chans initial_checkpoint input_img_mode input_key input_size interpolation jsd jsd_loss
      kd_distill_type kd_loss_type kd_model_name kd_student_feature_dim kd_teacher_feature_dim kd_temperature
      kd_token_distill_type layer_decay layer_decay_min_scale layer_decay_no_opt_scale local_rank log_interval log_wandb
      lr lr_base lr_base_scale lr_base_size lr_cycle_decay lr_cycle_limit lr_cycle_mul lr_decay_fn lr_k_decay lr_noise
      lr_noise_pct lr_noise_std lr_stable_timescale mean min_lr mixup mixup_mode mixup_off_epoch mixup_prob
      mixup_switch_prob model model_dtype model_ema model_ema_decay model_ema_force_cpu model_ema_warmup model_kwargs
      momentum naflex_loader naflex_loss_scale naflex_max_seq_len naflex_patch_size_probs naflex_patch_sizes
      naflex_patchify_channels_first naflex_train_seq_lens native_amp no_aug no_ddp_bb no_prefetcher no_resume_opt
      num_classes opt opt_betas opt_eps opt_foreach opt_kwargs output patience_epochs pin_mem pretrained pretrained_path
      ratio recount recovery_interval remode reprob resplit resume save_images scale sched sched_on_updates seed
      smoothing split_bn start_epoch std sync_bn synchronize_step target_key task_loss_weight torchcompile
      torchcompile_mode torchscript train_batch_sizes train_batches_per_epoch train_crop_mode train_img_sizes
      train_interpolation train_num_samples train_size_probs train_size_random_mix train_size_schedule
      train_size_schedule_spread train_split tta use_multi_epochs_loader val_interval val_num_samples val_split
      validation_batch_size validation_batch_size_multiplier variable_batch_loss_scale vflip wandb_project
      wandb_resume_id wandb_tags warmup_epochs warmup_lr warmup_prefix weight_decay worker_seeding workers

transformers:
  name: transformers
  keys:
    top: accelerator_config activation_checkpointing activation_checkpointing_kwargs adafactor adam_beta1 adam_beta2
      adam_epsilon auto_find_batch_size average_tokens_across_devices batch_eval_metrics bf16 bf16_full_eval data_seed
      dataloader_drop_last dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers
      dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_backend ddp_broadcast_buffers
      ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout debug deepspeed default_optim
      disable_tqdm do_eval do_predict do_train enable_jit_checkpoint eval_accumulation_steps eval_delay
      eval_do_concat_batches eval_on_start eval_steps eval_strategy eval_use_gather_object evaluation_strategy fp16
      fp16_full_eval fp16_opt_level fsdp
      fsdp_config fsdp_transformer_layer_cls_to_wrap full_determinism generation_config generation_max_length
      generation_num_beams gradient_accumulation_steps gradient_checkpointing gradient_checkpointing_kwargs
      greater_is_better group_by_length half_precision_backend hub_always_push hub_model_id hub_private_repo
      hub_revision hub_strategy hub_token ignore_data_skip include_for_metrics include_num_input_tokens_seen label_names
      label_smoothing_factor learning_rate length_column_name liger_kernel_config load_best_model_at_end local_rank
      log_level log_level_replica log_on_each_node logging_dir logging_first_step logging_nan_inf_filter logging_steps
      logging_strategy lr_scheduler_kwargs lr_scheduler_type max_grad_norm max_steps metric_for_best_model
      neftune_noise_alpha no_cuda num_train_epochs optim optim_args optim_target_modules output_dir overwrite_output_dir
      parallelism_config past_index per_device_eval_batch_size per_device_train_batch_size predict_with_generate
      prediction_loss_only project push_to_hub remove_unused_columns report_to restore_callback_states_from_checkpoint
      resume_from_checkpoint run_name save_on_each_node save_only_model save_safetensors save_steps save_strategy
      save_total_limit seed skip_memory_metrics sortish_sampler tf32 torch_compile torch_compile_backend
      torch_compile_mode torch_empty_cache_steps trackio_bucket_id trackio_space_id trackio_static_space_id
      train_sampling_strategy use_cache use_cpu use_liger_kernel warmup_ratio warmup_steps weight_decay
    "*": adjust_scheduler exponential_decay_length_penalty

trl:
  name: TRL
  extends: transformers
  keys:
    top: activation_offloading assistant_only_loss attn_implementation beta bnb_4bit_quant_storage bnb_4bit_quant_type
      cache_implementation cast_lm_head_to_fp32 center_rewards_coefficient chat_template_kwargs chat_template_path
      columns completion_only_loss data_dir data_files dataset_config dataset_kwargs dataset_name dataset_num_proc
      dataset_streaming dataset_test_split dataset_text_field dataset_train_split datasets delta desirable_weight
      disable_dropout discopop_tau ds3_gather_for_generation dtype entropy_coef entropy_coef_delta entropy_coef_max
      entropy_coef_min entropy_target eos_token epsilon epsilon_high eval_packing f_alpha_divergence_coef
      f_divergence_type fraction generation_batch_size generation_kwargs ignore_bias_buffers importance_sampling_level
      label_smoothing ld_alpha load_in_4bit load_in_8bit log_completions log_completions_hub_repo log_multimodal
      log_unique_prompts lora_alpha lora_dropout lora_modules_to_save lora_r lora_target_modules lora_target_parameters
      lora_task_type loss_type loss_weights mask_truncated_completions max_completion_length max_length
      max_prompt_length max_seq_length max_tool_calling_iterations min_p model_init_kwargs model_name_or_path
      model_revision multi_objective_aggregation name normalize_advantages num_completions_to_print num_generations
      num_generations_eval num_iterations off_policy_mask_threshold packing packing_strategy pad_to_multiple_of
      pad_token padding_free path precompute_ref_batch_size precompute_ref_log_probs ref_model_mixup_alpha
      ref_model_sync_steps repetition_penalty reward_clip_range reward_weights router_aux_loss_coef sapo_temperature_neg
      sapo_temperature_pos scale_rewards shuffle_dataset split steps_per_generation streaming sync_ref_model temperature
      test_split_size top_entropy_quantile top_k top_p torch_dtype transformers_continuous_batching_config
      truncation_mode trust_remote_code undesirable_weight use_adaptive_entropy use_bias_correction_kl
      use_bnb_nested_quant use_dora use_peft use_rslora use_transformers_continuous_batching use_transformers_paged
      use_vllm use_weighting vespo_k_neg vespo_k_pos vespo_lambda_neg vespo_lambda_pos vllm_enable_sleep_mode
      vllm_gpu_memory_utilization vllm_group_port vllm_importance_sampling_cap vllm_importance_sampling_clip_max
      vllm_importance_sampling_clip_min vllm_importance_sampling_correction vllm_importance_sampling_mode
      vllm_max_model_length vllm_mode vllm_model_impl vllm_server_base_url vllm_server_host vllm_server_port
      vllm_server_timeout vllm_structured_outputs_regex vllm_tensor_parallel_size

llama_factory:
  name: LLaMA-Factory
  extends: transformers
  keys:
    top: adapter_folder adapter_name_or_path add_special_tokens add_tokens additional_target apollo_layerwise
      apollo_proj apollo_proj_type apollo_rank apollo_scale apollo_scale_front apollo_scale_type apollo_target
      apollo_update_interval asft_alpha audio_sampling_rate badam_mask_mode badam_mode badam_start_block
      badam_switch_interval badam_switch_mode badam_update_ratio badam_verbose block_diag_attn buffer_size cache_dir
      compute_accuracy compute_dtype create_new_adapter crop_to_patches cutoff_len data_shared_file_system dataset
      dataset_dir default_system device_map disable_gradient_checkpointing disable_shuffling do_sample
      double_quantization dpo_label_smoothing eaft_alpha early_stopping_steps enable_liger_kernel enable_thinking
      enable_torch_profiler eval_dataset eval_num_beams eval_on_each_dataset export_device export_dir
      export_hub_model_id export_legacy_format export_quantization_bit export_quantization_dataset
      export_quantization_maxlen export_quantization_nsamples export_size finetuning_type flash_attn fp8 fp8_backend
      fp8_enable_fsdp_float8_all_gather freeze_extra_modules freeze_language_model freeze_multi_modal_projector
      freeze_trainable_layers freeze_trainable_modules freeze_vision_tower galore_layerwise galore_proj_type galore_rank
      galore_scale galore_target galore_update_interval hf_hub_token hyper_parallel_args hyper_parallel_cp_size
      ignore_pad_token_for_loss image_do_pan_and_scan image_max_pixels image_min_pixels
      include_effective_tokens_per_second infer_backend infer_dtype init_special_tokens interleave_probs
      kt_config kt_cpu_activation kt_expert_checkpoint_path kt_lora_expert_intermediate_size kt_lora_expert_num
      kt_non_expert_weight_path kt_use_lora_experts kt_weight_path kto_chosen_weight kto_rejected_weight ld_alpha
      length_penalty lora_alpha lora_dropout lora_rank lora_target loraplus_lr_embedding loraplus_lr_ratio
      low_cpu_mem_usage mask_history master_addr master_port max_length max_new_tokens max_samples media_dir
      megatron_bridge_args mix_strategy mixture_of_depths model_max_length model_name_or_path model_revision
      module_dropout moe_aux_loss_coef ms_hub_token neat_packing new_special_tokens_config num_beams offload_folder
      oft_block_size oft_rank oft_target om_hub_token overwrite_cache packing pissa_convert pissa_init pissa_iter
      plot_loss ppo_buffer_size ppo_epochs ppo_score_norm ppo_target ppo_whiten_rewards pref_bco_weight pref_beta
      pref_ftx pref_loss preprocessing_batch_size preprocessing_num_workers preserve_thinking print_param_status
      profile_modules profiler_active_steps profiler_output_dir profiler_profile_memory profiler_record_shapes
      profiler_repeat profiler_wait_steps profiler_warmup_steps profiler_with_stack pure_bf16 quantization_bit
      quantization_device_map quantization_method quantization_type ray_init_kwargs ray_num_workers ref_model
      ref_model_adapters ref_model_quantization_bit repetition_penalty resize_vocab reward_model reward_model_adapters
      reward_model_quantization_bit reward_model_type rope_scaling sglang_config sglang_lora_backend sglang_maxlen
      sglang_mem_fraction sglang_tp_size shift_attn simpo_gamma skip_special_tokens split_special_tokens stage streaming
      swanlab_api_key swanlab_lark_secret swanlab_lark_webhook_url swanlab_logdir swanlab_mode swanlab_project
      swanlab_run_name swanlab_workspace temperature template tokenized_path tool_format top_k top_p train_from_scratch
      train_on_prompt trust_remote_code upcast_layernorm upcast_lmhead_output use_adam_mini use_apollo use_asft_loss
      use_audio_in_video use_badam use_dft_loss use_dora use_eaft_loss use_fast_tokenizer use_galore use_hyper_parallel
      use_kt use_kv_cache use_llama_pro use_mca use_megatron_bridge use_muon use_reentrant_gc use_rslora use_swanlab
      use_unsloth use_unsloth_gc use_v1_kernels val_size video_fps video_max_pixels video_maxlen video_min_pixels
      vllm_config vllm_enforce_eager vllm_gpu_util vllm_max_lora_rank vllm_maxlen
