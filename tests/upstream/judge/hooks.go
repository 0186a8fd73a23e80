package main

import (
	"context"
	"errors"
	"fmt"
	"slices"

	celgo "github.com/google/cel-go/cel"
	celtypes "github.com/google/cel-go/common/types"
	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/admission/plugin/cel"
	"k8s.io/apiserver/pkg/admission/plugin/webhook/matchconditions"
	celconfig "k8s.io/apiserver/pkg/apis/cel"
	"k8s.io/apiserver/pkg/cel/environment"
)

// registration replaces the hooks that requests are put to.
type registration struct {
	// A validating webhook has no field that a mutating one lacks.
	Webhooks []registrationv1.MutatingWebhook
	Policies []registrationv1.ValidatingAdmissionPolicy
}

// hook is a webhook or an admission policy.
type hook struct {
	name       string
	scope      registrationv1.MatchResources
	conditions cel.ConditionEvaluator
	// Of a policy only.
	validations cel.ConditionEvaluator
}

var (
	hooks           []hook
	baseEnvironment = environment.MustBaseEnvSet(environment.DefaultCompatibilityVersion())
	declarations    = cel.OptionalVariableDeclarations{HasAuthorizer: true}
	compiler        = cel.NewCompiler(baseEnvironment)
	// Most conditions are the same in every registration, and the long ones are slow to compile.
	compiled = map[registrationv1.MatchCondition]cel.CompilationResult{}
)

func (r registration) compile() error {
	hooks = nil
	for _, webhook := range r.Webhooks {
		scope := registrationv1.MatchResources{
			NamespaceSelector: webhook.NamespaceSelector,
			ObjectSelector:    webhook.ObjectSelector,
		}
		for _, rule := range webhook.Rules {
			named := registrationv1.NamedRuleWithOperations{RuleWithOperations: rule}
			scope.ResourceRules = append(scope.ResourceRules, named)
		}
		conditions, err := compileConditions(webhook.MatchConditions)
		if err != nil {
			return fmt.Errorf("%s: %w", webhook.Name, err)
		}
		hooks = append(hooks, hook{name: webhook.Name, scope: scope, conditions: conditions})
	}
	for _, policy := range r.Policies {
		conditions, conditionsErr := compileConditions(policy.Spec.MatchConditions)
		validations, validationsErr := compileValidations(policy.Spec)
		if err := errors.Join(conditionsErr, validationsErr); err != nil {
			return fmt.Errorf("%s: %w", policy.Name, err)
		}
		hooks = append(hooks, hook{policy.Name, *policy.Spec.MatchConstraints, conditions, validations})
	}
	return nil
}

// The API server accepts an expression in one environment, and runs it in another.
func compileConditions(conditions []registrationv1.MatchCondition) (cel.ConditionEvaluator, error) {
	var results []cel.CompilationResult
	for _, condition := range conditions {
		if _, known := compiled[condition]; !known {
			accessor := (*matchconditions.MatchCondition)(&condition)
			accepted := compiler.CompileCELExpression(accessor, declarations, environment.NewExpressions)
			if accepted.Error != nil {
				return nil, fmt.Errorf("condition %s: %w", condition.Name, accepted.Error)
			}
			compiled[condition] = compiler.CompileCELExpression(accessor, declarations, environment.StoredExpressions)
		}
		results = append(results, compiled[condition])
	}
	return cel.NewCondition(results), nil
}

type expression struct {
	name, text string
	returns    []*celgo.Type
}

func (e expression) GetName() string            { return e.name }
func (e expression) GetExpression() string      { return e.text }
func (e expression) ReturnTypes() []*celgo.Type { return e.returns }

// compileValidations takes in the messages too, so that an error in one is seen.
func compileValidations(policy registrationv1.ValidatingAdmissionPolicySpec) (cel.ConditionEvaluator, error) {
	composited, err := cel.NewCompositedCompiler(baseEnvironment)
	if err != nil {
		return nil, err
	}
	for _, variable := range policy.Variables {
		named := expression{variable.Name, variable.Expression, []*celgo.Type{celgo.AnyType, celgo.DynType}}
		if result := composited.CompileAndStoreVariable(named, declarations, environment.NewExpressions); result.Error != nil {
			return nil, fmt.Errorf("variable %s: %w", variable.Name, result.Error)
		}
	}
	var expressions []cel.ExpressionAccessor
	for _, validation := range policy.Validations {
		expressions = append(expressions, expression{"", validation.Expression, []*celgo.Type{celgo.BoolType}})
		if validation.MessageExpression != "" {
			// The API server asks for a message only when it refuses.
			message := fmt.Sprintf("(%s) ? '' : (%s)", validation.Expression, validation.MessageExpression)
			expressions = append(expressions, expression{"", message, []*celgo.Type{celgo.StringType}})
		}
	}
	validations := composited.CompileCondition(expressions, declarations, environment.NewExpressions)
	return validations, errors.Join(validations.CompilationErrors()...)
}

// catches tells whether a webhook would be called, or a policy would refuse.
func (h hook) catches(attributes *admission.VersionedAttributes, namespace *corev1.Namespace) (bool, error) {
	// Under Ignore an error would hide as a mismatch, and beside a false condition it would hide anyway.
	if _, err := results(h.conditions, attributes, nil, celconfig.RuntimeCELCostBudgetMatchConditions); err != nil {
		return false, err
	}
	matcher := matchconditions.NewMatcher(h.conditions, new(registrationv1.Fail), "webhook", "admit", h.name)
	match := matcher.Match(context.Background(), attributes, nil, nil)
	if !match.Matches || h.validations == nil {
		return match.Matches, match.Error
	}
	found, err := results(h.validations, attributes, namespace, celconfig.RuntimeCELCostBudget)
	refuses := func(result cel.EvaluationResult) bool { return result.EvalResult == celtypes.False }
	return slices.ContainsFunc(found, refuses), err
}

func results(
	evaluator cel.ConditionEvaluator, attributes *admission.VersionedAttributes, namespace *corev1.Namespace, budget int64,
) ([]cel.EvaluationResult, error) {
	request := cel.CreateAdmissionRequest(
		attributes.Attributes,
		metav1.GroupVersionResource(attributes.GetResource()),
		metav1.GroupVersionKind(attributes.VersionedKind),
	)
	found, _, err := evaluator.ForInput(
		context.Background(), attributes, request, cel.OptionalVariableBindings{}, namespace, budget,
	)
	for _, result := range found {
		err = errors.Join(err, result.Error)
	}
	return found, err
}
